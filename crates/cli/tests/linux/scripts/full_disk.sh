# shellcheck shell=sh
# Saves a VM into a home that is too small for it, and then again once there is room.
export RAMET_HOME=/tmp/small
mkdir $RAMET_HOME
mount -t tmpfs -o size=3m small $RAMET_HOME
ramet boot vm --bare --kernel /probe.elf --memory 64M >/dev/null
echo 'fill 0 1000 1' | ramet console vm >/dev/null &
until ramet logs vm | grep -q '^ok'; do usleep 50000; done
kill $!
# The first fails while the VM is paused, and the second after it.
for size in 3m 6m; do
    mount -o remount,size=$size $RAMET_HOME
    ramet snapshot save vm saved 2>&1 && exit 1
done
echo "published: $(ramet snapshot ls --json)$(ls $RAMET_HOME/tmp)"
ramet inspect vm | awk -F'"' '/"state"/ { print $4 }'
mount -o remount,size=16m $RAMET_HOME
ramet snapshot save vm saved
test "$(ramet snapshot inspect saved | awk '/stored_bytes/ { print int($2 / 4096) }')" -gt 1000
ramet rm -f vm
