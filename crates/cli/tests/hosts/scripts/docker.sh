# shellcheck shell=sh
systemctl start docker
image=$(docker load --quiet --input ramet-*-image.tar | sed 's/^Loaded image: //')
inside() { docker exec -i box ramet "$@"; }
start() {
    docker rm --force box
    docker run --detach --name box --network none --init --entrypoint sleep "$@" "$image" infinity
}
# Checks that all of Ramet's cgroups are inside the container's.
check_subtree() {
    container=/sys/fs/cgroup/system.slice/docker-$(docker inspect --format '{{.Id}}' box).scope
    find /sys/fs/cgroup -name 'ramet-*' | grep "^$container/"
    [ -z "$(find /sys/fs/cgroup -name 'ramet-*' -not -path "$container/*")" ]
}

refuses 'start the container with --device /dev/kvm' docker run --rm --network none "$image" run builtin -- true

# No capability, the default seccomp profile, and a home on overlayfs.
start --device /dev/kvm --cap-drop ALL --security-opt no-new-privileges \
    --user 1234 --group-add "$(stat -c %g /dev/kvm)"
says 'VMs run uncapped: this container' inside run builtin -- echo hello
says 'guest +yes' inside doctor --report
also_said 'home file system +0x794c7630'
says 'None sees another' inside demo
refuses 'cannot apply the CPU limits' inside run builtin --cpu-quota-us 50000 -- true

start --privileged --volume store:/var/lib/ramet
says 'guest +yes' inside doctor
also_said 'cpu limits +yes'
check_cpu_limit inside
check_subtree

# As a privileged pod does, it sees the node's cgroups.
start --privileged --volume store:/var/lib/ramet --cgroupns host
quietly inside run builtin --cpu-quota-us 90000 -- true
check_subtree

# It may write to them, and its seccomp profile hides clone3.
start --device /dev/kvm --volume store:/var/lib/ramet --cgroupns host --volume /sys/fs/cgroup:/sys/fs/cgroup
check_cpu_limit inside
check_subtree
