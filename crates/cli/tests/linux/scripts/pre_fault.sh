# shellcheck shell=sh
# Prints how many of its pages KVM has mapped for a hinted clone whose guest has touched none.
export RAMET_HOME=/tmp/hinted
mkdir -p /kernel-debug
mount -t debugfs none /kernel-debug
# In huge pages its memory, which is all zero, would be left out of the hint.
ramet boot base --bare --kernel /probe.elf --memory 64M --thp off >/dev/null
ramet snapshot save base base >/dev/null
ramet rm -f base
hint=$RAMET_HOME/snapshots/base/mmap.hint

# A hint is about a clone's first two seconds, which a busy host may let pass.
for _ in $(seq 20); do
    : >"$hint"
    printf 'work 0 0 500 500 4096\noff\n' | ramet run base >/dev/null
    sleep 1
    ramet clone base --name idle >/dev/null
    sleep 2
    pid=$(ramet inspect idle | sed -n 's/.*"pid": \([0-9]*\).*/\1/p')
    mapped=$(cat /kernel-debug/kvm/"$pid"-*/pages_4k)
    ramet rm -f idle
    [ "$mapped" -lt 500 ] || break
done
umount /kernel-debug
echo "$mapped"
