#!/usr/bin/env bash
# Builds a test fixture once, then runs every test at the same time, each in a clone of its own.
# The tests wreck the fixture, and none of them notices the others.
set -euo pipefail

names=(insert delete count drop)
# shellcheck disable=SC2016 # The guest expands these.
declare -A tests=(
    [insert]='echo 1001 >> /table; [ "$(wc -l < /table)" = 1001 ]'
    [delete]='sed -i 1,500d /table; [ "$(wc -l < /table)" = 500 ]'
    [count]='[ "$(wc -l < /table)" = 1000 ]'
    [drop]='rm /table'
)

fixture=fixture-$$
trap 'ramet rm -f "$fixture"; ramet snapshot rm "$fixture"' EXIT
ramet boot "$fixture" builtin >/dev/null
ramet exec "$fixture" -- sh -c 'seq 1000 > /table'
ramet snapshot save "$fixture" "$fixture" >/dev/null

declare -A pids
for name in "${names[@]}"; do
    ramet run "$fixture" -- sh -ec "${tests[$name]}" &
    pids[$name]=$!
done

status=0
for name in "${names[@]}"; do
    if wait "${pids[$name]}"; then
        echo "ok $name"
    else
        echo "FAILED $name"
        status=1
    fi
done
exit $status
