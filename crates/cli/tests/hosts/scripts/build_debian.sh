# shellcheck shell=sh
# Makes a disk with Debian 13, and the kernel and the initrd of both Debian 12 and 13.
# shellcheck disable=SC2016
mmdebstrap --quiet --variant=extract --include=linux-image-cloud-amd64 bookworm old
mmdebstrap --quiet --variant=apt \
    --include=linux-image-cloud-amd64,initramfs-tools,zstd,udev,systemd-sysv,dbus,libpam-systemd \
    --include=libnss-myhostname,openssh-server,sudo,e2fsprogs,jq,curl,docker.io,docker-cli \
    --essential-hook='mkdir -p "$1/etc/initramfs-tools/conf.d"' \
    --essential-hook='echo MODULES=list >"$1/etc/initramfs-tools/conf.d/small"' \
    trixie root
cp -r old/lib/modules/* root/usr/lib/modules
cp old/boot/* root/boot

cat >root/etc/systemd/system/test.service <<'END'
[Unit]
After=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff
[Service]
Type=oneshot
WorkingDirectory=/srv
Environment=HOME=/root
ExecStart=sh -c '{ tar xf /dev/disk/by-id/virtio-input && sh -euv test.sh; echo "the script ended with $?"; } 2>&1 | sed /^the.script.ended/q'
StandardOutput=tty
TTYPath=/dev/ttyS0
[Install]
WantedBy=graphical.target
END
mkdir -p root/etc/docker
echo '{"bridge": "none", "iptables": false, "ip6tables": false}' >root/etc/docker/daemon.json
echo host >root/etc/hostname
echo '127.0.0.1 localhost' >root/etc/hosts
: >root/etc/resolv.conf
rm root/etc/apt/sources.list
printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >>root/etc/initramfs-tools/modules
chroot root sh -ec '
    for release in $(ls /usr/lib/modules); do
        depmod "$release"
        mkinitramfs -o "/boot/initrd.img-$release" "$release"
    done
    useradd --create-home --groups kvm tester
    ssh-keygen -q -N "" -t ed25519 -f /root/.ssh/id_ed25519
    install -D /root/.ssh/id_ed25519.pub /home/tester/.ssh/authorized_keys
    systemctl enable test.service
    systemctl disable docker.service containerd.service
    systemctl mask serial-getty@ttyS0.service apt-daily.timer apt-daily-upgrade.timer'
for series in 6.1 6.12; do
    cp root/boot/vmlinuz-$series.* vmlinuz-$series
    cp root/boot/initrd.img-$series.* initrd-$series
done
PATH=$PATH:/usr/sbin mke2fs -q -t ext4 -b 4096 -L root -d root disk 16G
rm -r old root
