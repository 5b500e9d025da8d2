# shellcheck shell=sh
# Makes bin/qemu-system-x86_64, which runs Debian 13's QEMU on its own libraries.
mmdebstrap --quiet --variant=extract --include=qemu-system-x86 trixie root
mkdir bin
cat >bin/qemu-system-x86_64 <<'END'
#!/bin/sh
usr=$(dirname "$0")/../root/usr
libraries=$usr/lib/x86_64-linux-gnu
export QEMU_MODULE_DIR="$libraries/qemu"
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$usr/bin/qemu-system-x86_64" \
    -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
END
chmod +x bin/qemu-system-x86_64
