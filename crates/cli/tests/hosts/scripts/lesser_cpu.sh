# shellcheck shell=sh
refuses 'cannot run the snapshot, which needs avx2' ramet run warm -- true
says '^none$' ramet run builtin -- sh -c 'grep -o avx2 /proc/cpuinfo || echo none'
