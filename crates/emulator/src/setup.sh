# shellcheck shell=bash
# Makes a diskless guest into the emulated host. $1 is the number of CPUs.
set -e

mkdir -p /store
mount -t ext4 -o noatime,discard /dev/vda /store
chmod 700 /store
for device in /dev/kvm /dev/userfaultfd; do
    [ -c $device ] || { echo "the kernel offers no $device"; exit 1; }
done
# Every restore would print a line about an MSR, to a serial port.
echo N > /sys/module/kvm/parameters/report_ignored_msrs
cd /sys/fs/cgroup
echo '+cpu +cpuset +memory +pids' > cgroup.subtree_control

[ "$1" -gt 1 ] || exit 0

# Under QEMU, a kernel that patches its own code while a second CPU runs can panic. So the static
# keys that Ramet would flip are turned on for good, before any other CPU is online.
mkdir pinned
echo 100000 > pinned/cpu.max
(exec -a hold-kvm /init) &
until [ -e /run/ramet/kvm-held ]; do
    kill -0 $!
    sleep 0.05
done
for cpu in /sys/devices/system/cpu/cpu[1-9]*; do
    echo 1 > "$cpu/online"
done
