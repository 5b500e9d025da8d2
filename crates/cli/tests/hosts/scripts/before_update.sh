# shellcheck shell=sh
tar --extract --file ramet-*.tar.gz --directory /usr/local --strip-components 1
says 'guest +yes' ramet doctor
says 'None sees another' ramet demo
ramet boot base builtin --cpus 2 --memory 128M
ramet exec base -- sh -c 'echo warm >/dev/shm/state'
ramet snapshot save base warm
ramet hibernate base
