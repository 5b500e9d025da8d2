# shellcheck shell=sh
says warm ramet run warm -- cat /dev/shm/state
ramet resume base
says warm ramet exec base -- cat /dev/shm/state

# The guest's clock starts right, and stays so.
for pause in 0 20; do
    sleep $pause
    before=$(date +%s)
    guest=$(ramet exec base -- date +%s)
    [ "$guest" -ge $((before - 2)) ] && [ "$guest" -le $(($(date +%s) + 1)) ] || exit 1
done
ramet rm -f base
says clwb ramet run builtin -- grep -o clwb /proc/cpuinfo
