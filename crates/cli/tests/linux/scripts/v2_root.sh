# shellcheck shell=sh
# Prints a clone's limits, and then those of one whose manager dies between loading and arming.
export RAMET_HOME=/tmp/v2-root
ramet boot base --bare --kernel /probe.elf --memory 64M >/dev/null
ramet snapshot save base warm >/dev/null
limits="--cpu-quota-us 50000 --cpu-period-us 200000 --cpu-weight 7 --cpuset-cpus 0"
# shellcheck disable=SC2086
ramet clone warm --name armed $limits >/dev/null
cd "$(ramet inspect armed | awk -F'"' '/"cgroup"/ { print $4 }')" || exit
grep -q . cgroup.procs
cat cpu.max cpu.max.burst cpu.weight cpuset.cpus memory.max pids.max | xargs
cd ..
ramet rm -f base armed
# shellcheck disable=SC2086
RAMET_FAILPOINT=loaded ramet clone warm $limits 2>/dev/null || true
cat ./*/cpu.max ./*/cpu.max.burst ./*/cpu.weight | xargs
ramet gc >/dev/null
test ! -e "$PWD"
