# shellcheck shell=sh
# Saves a VM that has filled its RAM into a home on tmpfs, whose pages the kernel cannot write back.
# Prints the VM's state, and its memory limit before and after.
export RAMET_HOME=/tmp/roomy
mkdir $RAMET_HOME
mount -t tmpfs -o size=1200m roomy $RAMET_HOME
ramet boot vm --bare --kernel /probe.elf --memory 448M >/dev/null
limit=$(ramet inspect vm | awk -F'"' '/"cgroup"/ { print $4 }')/memory.max
echo 'fill 0 108000 1' | ramet console vm >/dev/null &
until ramet logs vm | grep -q '^ok'; do sleep 1; done
kill $!
cat "$limit"
ramet snapshot save vm saved
cat "$limit"
ramet inspect vm | awk -F'"' '/"state"/ { print $4 }'
ramet rm -f vm
umount -l $RAMET_HOME
