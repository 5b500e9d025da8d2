# shellcheck shell=sh
# Lays out cgroups as systemd does for a login, and runs ramet from the root-owned session.
slice=/sys/fs/cgroup/user.slice/user-1000.slice
service=$slice/user@1000.service
mkdir -p "$slice/session.scope" "$service/init.scope" /tmp/user/bin
for level in "$slice/.." "$slice"; do echo '+cpu +memory +pids' > "$level/cgroup.subtree_control"; done
chown -R 1000 "$service" /tmp/user
mkdir -p /etc
grep -qs ^tester /etc/passwd || echo 'tester:x:1000:1000::/tmp/user:/bin/sh' >> /etc/passwd
grep -qs ^tester /etc/group || echo 'tester:x:1000:' >> /etc/group

# Stands in for the user's service manager: it starts what it is asked to, inside the subtree.
mkfifo -m 666 /tmp/user/orders
cat > /tmp/user/bin/systemd-run <<'END'
#!/bin/sh
while [ "$1" != -- ]; do shift; done
shift
echo "cd $PWD; exec $*" > /tmp/user/orders
echo started >> /tmp/user/spawners
END
chmod +x /tmp/user/bin/systemd-run
as_user() {
    sh -c 'echo 0 > "$0/cgroup.procs"; exec su tester -c "export PATH=/tmp/user/bin:/bin; $1"' "$1" "$2" 2>&1
}
as_user "$service/init.scope" 'sh /tmp/user/orders' >/dev/null &
login() { as_user "$slice/session.scope" "$1"; }

boot="ramet boot base --bare --kernel /probe.elf --memory 64M"
chmod 600 /dev/kvm /dev/userfaultfd
login "$boot" && exit 1
chmod 666 /dev/kvm
login "$boot && ramet snapshot save base warm"
login "ramet clone warm --restore-mode ondemand" && exit 1
login "ramet clone warm --cpuset-cpus 0" && exit 1
login "ramet clone warm --name capped --cpu-quota-us 30000"
cgroup=$(login "ramet inspect capped" | awk -F'"' '/"cgroup"/ { print $4 }')
grep -q . "$cgroup/cgroup.procs"
echo "capped at $(cat "$cgroup/cpu.max")"
login "ramet rm -f base capped"
echo "spawners: $(wc -l < /tmp/user/spawners)"
