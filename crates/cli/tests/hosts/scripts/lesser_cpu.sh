# shellcheck shell=sh
refuses 'cannot run the snapshot, which needs clwb' ramet run warm -- true
says '^none$' ramet run builtin -- sh -c 'grep -o clwb /proc/cpuinfo || echo none'
