# shellcheck shell=sh
# Boots from the host's pool of huge pages, and asks a clone in each mode for an answer.
export RAMET_HOME=/tmp/huge
boot="ramet boot base --bare --kernel /probe.elf --memory 64M --hugepages"
$boot 2>&1 && exit 1
echo 64 > /proc/sys/vm/nr_hugepages
$boot
ramet snapshot save base warm
ramet rm -f base
ramet clone warm --strict 2>&1 && exit 1
for mode in mmap ondemand; do
    printf 'ping\noff\n' | ramet run warm --restore-mode $mode 2>/dev/null | grep '^ok'
done
echo 0 > /proc/sys/vm/nr_hugepages
