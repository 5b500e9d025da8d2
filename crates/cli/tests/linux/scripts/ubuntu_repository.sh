# shellcheck shell=sh
# Makes an apt repository in the working folder, with packages that are laid out as Ubuntu's are, from
# the bundle in the folder `bundle`. The kernel's release is $1, and apt.conf points apt at them.
release=$1
pack() {
    mkdir -p "$1/DEBIAN" "$1/usr/share/doc/$1"
    echo "The licence of $1" >"$1/usr/share/doc/$1/copyright"
    printf 'Package: %s\nVersion: 1\nArchitecture: amd64\nSource: %s\nMaintainer: none\nDescription: test\n' \
        "$1" "$2" >"$1/DEBIAN/control"
    dpkg-deb --root-owner-group -Zzstd -z1 --build "$1" "repository/$1.deb"
    {
        cat "$1/DEBIAN/control"
        echo "Filename: ./$1.deb"
        echo "Size: $(stat -c %s "repository/$1.deb")"
        printf 'SHA256: %s\n\n' "$(sha256sum "repository/$1.deb" | cut -d' ' -f1)"
    } >>repository/Packages
    rm -r "$1"
}
mkdir -p repository empty/partial

install -Dm600 bundle/vmlinux "linux-image-$release/boot/vmlinuz-$release"
pack "linux-image-$release" linux-signed

modules=linux-modules-$release/lib/modules/$release
mkdir -p "$modules/kernel/drivers"
for module in bundle/*-modules/*.ko; do
    name=$(basename "$module")
    zstd --quiet --force "$module" -o "$modules/kernel/drivers/${name#*-}.zst"
done
for name in ext4 virtio_console; do
    [ -e "$modules/kernel/drivers/$name.ko.zst" ] || echo "kernel/$name.ko"
done >"$modules/modules.builtin"
pack "linux-modules-$release" linux

if [ ! -e repository/busybox-static.deb ]; then
    install -D bundle/busybox busybox-static/usr/bin/busybox
    pack busybox-static busybox
fi

echo "deb [trusted=yes] file:$PWD/repository ./" >sources.list
cat >apt.conf <<END
Dir::Etc::SourceList "$PWD/sources.list";
Dir::Etc::SourceParts "$PWD/empty";
Dir::Etc::Parts "$PWD/empty";
Dir::State::Lists "$PWD/empty";
Dir::State::Status "/dev/null";
Dir::Cache "$PWD/empty";
END
