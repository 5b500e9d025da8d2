# shellcheck shell=sh
dpkg --install ramet_*.deb
job() { systemd-run --quiet --wait --pipe --collect --unit job --uid tester "$@"; }

says 'VMs run uncapped.*enable-linger' job ramet run builtin -- echo hello
quietly job ramet run builtin -- true
refuses 'cannot apply the CPU limits' job ramet run builtin --cpu-quota-us 50000 -- true
says 'guest +yes' job ramet doctor
also_said 'cpu limits +NO'
says 'VMs may end when job.service stops.*enable-linger' job ramet boot doomed builtin --memory 128M
says '"state": "stopped"' job ramet inspect doomed

loginctl enable-linger tester
systemctl start user@1000.service
says 'cpu limits +yes' job ramet doctor
says 'None sees another' job ramet demo
check_cpu_limit sudo -u tester ramet
quietly job ramet boot kept builtin --memory 128M
says alive job ramet exec kept -- echo alive
