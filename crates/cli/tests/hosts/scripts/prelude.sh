# shellcheck shell=sh
# What every script that runs in the machine can use.

# udev loads KVM in the background, and the boot does not wait for it.
udevadm settle

# Runs a command that must succeed, and print what matches the pattern $1.
says() {
    pattern=$1
    shift
    said=$("$@" 2>&1) || { echo "$said" && return 1; }
    echo "$said"
    echo "$said" | grep -qE "$pattern"
}

# Checks that the last command also printed what matches the pattern $1.
also_said() {
    echo "$said" | grep -qE "$1"
}

# Runs a command that Ramet must refuse, with a message that matches the pattern $1.
refuses() {
    pattern=$1
    shift
    said=$("$@" 2>&1) && status=0 || status=$?
    echo "$said"
    [ "$status" = 125 ] && echo "$said" | grep -qE "$pattern"
}

# Runs a command that must succeed, and print nothing on stderr.
quietly() {
    said=$("$@" 2>&1 >/dev/null) || { echo "$said" && return 1; }
    echo "$said"
    [ -z "$said" ]
}

# Checks that a quota holds a busy guest back. The arguments are the words that run `ramet`.
check_cpu_limit() {
    "$@" boot limited builtin --memory 128M --cpu-quota-us 50000
    echo "timeout 2 sh -c 'while :; do :; done'; true" | "$@" exec -i limited -- sh
    "$@" inspect limited >limited.json
    jq -e '.usage.throttled_us > 1000000' limited.json
    "$@" rm -f limited
}

await_logout() {
    while systemctl is-active --quiet user@1000.service; do sleep 1; done
}
