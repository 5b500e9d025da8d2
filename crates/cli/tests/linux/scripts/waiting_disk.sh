# shellcheck shell=sh
# Has a clone of $SNAPSHOT write while its home is full. The first time there is room again, and
# the second time it is removed.
small=/tmp/waiting
mkdir $small
mount -t tmpfs -o size=400m small $small
RAMET_HOME=/store ramet snapshot export "$SNAPSHOT" | RAMET_HOME=$small ramet snapshot import base >/dev/null
export RAMET_HOME=$small
ramet clone base --name vm >/dev/null

state() {
    ramet ls | awk '$1 == "vm" { printf "%s", $2; if (match($0, /waiting.*/)) printf " %s", substr($0, RSTART); print "" }'
}
write_while_full() {
    cat /dev/zero >$small/ballast 2>/dev/null || true
    ramet exec vm -- sh -c "yes | head -c 4m | tee /dev/shm/$1 | dd of=/$1 bs=1M conv=fsync" 2>/dev/null &
    until state | grep waiting; do usleep 100000; done
}

write_while_full first
rm $small/ballast
wait $!
ramet exec vm -- sh -c 'echo 3 > /proc/sys/vm/drop_caches; cmp /first /dev/shm/first && echo whole'
state

write_while_full second
ramet rm -f vm
echo "left: $(ramet ls --json)"
wait
umount -l $small
