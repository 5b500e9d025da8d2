# shellcheck shell=sh
dpkg --install ramet_*.deb
login() { ssh -o StrictHostKeyChecking=no -o LogLevel=error tester@localhost "$@"; }

# This session stays open, as a user's terminal does.
ssh -n -o StrictHostKeyChecking=no tester@localhost sleep infinity &
session=$!
says 'guest +yes' login ramet doctor
also_said 'cpu limits +yes +under .*/user@1000.service/'
also_said 'logout +NO .*loginctl enable-linger'
says shipped login ramet kernel ls
says 'None sees another' login ramet demo
check_cpu_limit login ramet

# A static binary must not load the modules that this file names.
grep myhostname /etc/nsswitch.conf
refuses 'Connection refused' login ramet image pull registry.localhost:1/image
refuses 'cannot reach the registry' login ramet image pull host:1/image

says 'VMs end when you log out.*enable-linger' login ramet boot doomed builtin --memory 128M
kill $session
loginctl kill-user tester
await_logout
says '"state": "stopped"' login ramet inspect doomed

# With the fix, a VM and its published port outlast even the strictest logout.
login loginctl enable-linger || loginctl enable-linger tester
echo KillUserProcesses=yes >>/etc/systemd/logind.conf
systemctl restart systemd-logind
quietly login ramet boot kept builtin --memory 128M -p 8080:80
echo 'mkdir /www; echo alive >/www/index.html; httpd -h /www' | login ramet exec -i kept -- sh
while systemctl list-units --no-legend 'session-*.scope' | grep -q .; do sleep 1; done
# That is how long the user's manager and the spawner stay when nothing holds them.
sleep 15
says alive curl --silent 127.0.0.1:8080
says 'logout +yes' login ramet doctor
