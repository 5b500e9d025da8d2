//! A guest that does its worst harms only itself.

use crate::common::{Home, Vm, eventually};
use crate::warm_clone;

/// Freezes the agent, and takes its port from it by giving the driver the device anew.
const USURP: &str = "cd /sys/fs/cgroup; mkdir cell; echo 1 > cell/cgroup.procs; sleep 1
    echo 1 > cell/cgroup.freeze; until grep -q 'frozen 1' cell/cgroup.events; do sleep 0.1; done
    cd /sys/bus/virtio/drivers/virtio_console; device=$(echo virtio*)
    echo $device > unbind; echo $device > bind; until [ -e /dev/vport* ]; do sleep 0.1; done";

fn in_background(vm: &Vm, script: &str) {
    vm.home.sh(&format!("exec -d {vm}"), script);
}

#[test]
fn the_agent_and_other_vms_outlast_a_fork_bomb_exhausted_memory_and_a_full_disk() {
    let (home, neighbour) = (Home::linux(), warm_clone());
    let vm = home.start_one("boot glutton builtin --memory 128M --disk 64M");
    assert!(vm.sh("cat /dev/zero 2>&1 > /full; true").contains("No space left"));
    assert_eq!(vm.sh("tail /dev/zero; echo $?"), "137");

    in_background(
        &vm,
        "bomb() { while :; do (bomb) & sleep 1000; done; }; while :; do (bomb) & done",
    );
    // Built in, since the shell cannot fork by then.
    let refused = "read -r _ count < /sys/fs/cgroup/workloads/pids.events; echo $count";
    eventually("the bomb has hit its limit", || vm.sh(refused) != "0");
    assert_eq!(neighbour.sh("cat /state"), "warm");
    assert!(vm.private_bytes() < 140 << 20);
}

#[test]
fn an_agent_that_lies_ends_its_own_vm() {
    let vm = warm_clone();
    // Linux makes a port's node before the port can be opened.
    let lie = r"until printf '\377\377\377\377' > $(echo /dev/vport*); do sleep 0.1; done";
    in_background(&vm, &format!("{USURP}; {lie}"));
    eventually("the VM has stopped", || vm.inspect()["state"] == "stopped");
    let reason = vm.inspect()["reason"].take();
    assert!(reason.as_str().unwrap().contains("past the 4 MiB limit"), "{reason}");
}

#[test]
fn an_agent_that_is_dead_fails_each_request_and_its_vm_can_be_removed() {
    let (home, vm) = (Home::linux(), warm_clone());
    in_background(&vm, &format!("{USURP}; echo usurped > /dev/console"));
    eventually("the agent is gone", || home.ok(&format!("logs {vm}")).contains("usurped"));
    std::thread::scope(|scope| {
        scope.spawn(|| home.refuses(&format!("exec {vm} -- true"), "does not answer"));
        home.refuses(&format!("snapshot save {vm} never"), "did not answer");
    });
    home.ok(&format!("rm -f {vm}"));
}

#[test]
fn a_guests_words_carry_no_escapes_into_an_error() {
    let vm = warm_clone();
    let hook = r#"mkdir -p /etc/ramet/post-clone.d; cd /etc/ramet/post-clone.d; name=$(printf 'a\033[2Jb')
        printf '#!/bin/sh\necho "$0"; exit 1' > "$name"; chmod +x "$name""#;
    vm.sh(hook);
    let said = vm.home.command(&format!("fork {vm}")).output().unwrap().stderr;
    let said = String::from_utf8(said).unwrap();
    assert!(said.contains("[2Jb failed") && !said.contains('\x1b'), "{said:?}");
}

#[test]
fn a_run_whose_kernel_panics_shows_the_panic() {
    let mut run = Home::linux().command(&format!("run {} -- sh -c", crate::warm()));
    crate::common::refusal(
        run.arg("echo c > /proc/sysrq-trigger"),
        "Kernel panic - not syncing: sysrq",
    );
}
