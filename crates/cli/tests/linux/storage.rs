//! Disks and memory under a real kernel.

use crate::common::{Home, Vm, eventually, scaled};
use crate::{warm, warm_clone};

const FROM_DISK: &str = "sync; echo 3 > /proc/sys/vm/drop_caches";

#[test]
fn clones_that_write_one_path_each_read_their_own() {
    let home = Home::linux();
    let clones = home.start(&format!("clone {} -n {}", warm(), scaled(3, 20)));
    clones.iter().for_each(|vm| _ = vm.sh(&format!("hostname >> /state; {FROM_DISK}")));
    clones.iter().for_each(|vm| assert_eq!(vm.sh("cat /state"), format!("warm\n{vm}")));
    home.ok(&format!("restore {} {}", clones[0], warm()));
    assert_eq!(clones[0].sh(&format!("{FROM_DISK}; cat /state")), "warm");
}

#[test]
fn snapshots_under_disk_load_resume_with_every_write_in_every_mode() {
    let mut vm = warm_clone();
    let load = "head -c 1m /dev/urandom > /dev/shm/data; while [ ! -e /stop ]; do \
        dd if=/dev/shm/data of=/data bs=256k oflag=direct conv=fsync 2>/dev/null; \
        dd if=/data bs=256k iflag=direct 2>/dev/null | cmp -s - /dev/shm/data || echo bad >> /log; \
        done; echo done >> /log";
    vm.home.sh(&format!("exec -d {vm}"), load);
    for mode in ["ondemand", "copy", "mmap"].iter().cycle().take(scaled(3, 30)) {
        vm = vm.home.start_one(&format!("fork {vm} --restore-mode {mode}"));
    }
    assert_eq!(
        vm.sh("touch /stop; until grep -qs done /log; do usleep 50000; done; cat /log"),
        "done"
    );
}

#[test]
fn freed_memory_goes_back_to_the_host_and_what_is_kept_stays_right() {
    let home = Home::linux();
    for mode in scaled(&["mmap"][..], &["mmap", "copy", "ondemand"]) {
        let vm = home.start_one(&format!("clone {} --restore-mode {mode}", warm()));
        let kept = vm.sh("dd if=/dev/zero of=/dev/shm/big bs=1M count=40 2>/dev/null; \
            head -c 200k /dev/urandom | tee /dev/shm/kept | md5sum");
        let full = vm.private_bytes();
        vm.sh("rm /dev/shm/big");
        eventually("the memory is reported", || vm.private_bytes() < full - (12 << 20));
        assert_eq!(home.sh(&format!("run {}", vm.save()), "md5sum < /dev/shm/kept"), kept);
        home.ok(&format!("restore {vm} {}", warm()));
        assert_eq!(vm.sh("ls /dev/shm; cat /state"), "warm");
    }
}

#[test]
fn added_memory_is_online_before_the_first_command() {
    let home = Home::linux();
    let target: u64 = scaled(512, 16384);
    let total_mib = "awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo";
    let grown =
        |text: String| assert!((target - 100..target).contains(&text.parse().unwrap()), "{text}");
    let vm = home.start_one(&format!("clone {} --memory {target}M --strict", warm()));
    grown(vm.sh(total_mib));
    grown(home.start_one(&format!("fork {vm}")).sh(total_mib));
    home.ok(&format!("restore {vm} {}", warm()));
    assert_eq!(vm.inspect()["restore"]["rewound"], true);
    grown(vm.sh(total_mib));
}

#[test]
fn hibernation_keeps_identity_and_a_stop_keeps_the_disk() {
    let vm = warm_clone();
    let report = "cat /state /dev/shm/word /etc/machine-id; pidof sleep";
    let before = vm.sh(&format!(
        "echo disk > /state; echo ram > /dev/shm/word; sleep 600 & usleep 100000; {report}"
    ));
    vm.home.ok(&format!("pause {vm}"));
    vm.home.refuses(&format!("exec {vm} -- true"), "is paused");
    ["hibernate", "resume"].iter().for_each(|verb| _ = vm.home.ok(&format!("{verb} {vm}")));
    assert_eq!(vm.sh(report), before);
    vm.sh("echo more >> /state");
    vm.home.ok(&format!("stop {vm} --timeout 120"));
    assert_eq!(vm.inspect()["reason"], "it was asked to stop");
    vm.home.ok(&format!("start {vm}"));
    assert_eq!(vm.sh("ls /dev/shm; cat /state"), "disk\nmore");
}

#[test]
fn a_file_that_was_written_before_a_save_a_fork_or_a_hibernation_outlasts_a_crash() {
    let home = Home::linux();
    let read_after_crash = |vm: &Vm| {
        // This resets the guest at once, with nothing flushed.
        home.command(&format!("exec {vm} -- sh -c"))
            .arg("echo b > /proc/sysrq-trigger")
            .output()
            .unwrap();
        eventually("it has stopped", || vm.inspect()["state"] == "stopped");
        home.ok(&format!("start {vm}"));
        vm.sh("cat /file")
    };
    let source = warm_clone();
    source.sh("echo saved > /file");
    home.ok(&format!("pause {source}"));
    let vm = home.start_one(&format!("clone {}", source.save()));
    assert_eq!(source.inspect()["state"], "paused");
    assert_eq!(read_after_crash(&vm), "saved");

    home.ok(&format!("resume {source}"));
    source.sh("echo forked > /file");
    assert_eq!(read_after_crash(&home.start_one(&format!("fork {source}"))), "forked");

    vm.sh("echo hibernated >> /file");
    home.ok(&format!("hibernate {vm}"));
    home.ok(&format!("resume {vm}"));
    assert_eq!(read_after_crash(&vm), "saved\nhibernated");
}

#[test]
fn a_guest_that_panics_says_so_and_is_gone() {
    let mut run = Home::linux().command(&format!("run {} -- sh -c", warm()));
    crate::common::refusal(run.arg("echo c > /proc/sysrq-trigger"), "panicked");
}

#[test]
#[ignore = "waits out the agent's deadline; make test-long runs it"]
fn a_guest_that_cannot_take_added_memory_fails_the_restore() {
    let vm = warm_clone();
    vm.sh("echo offline > /sys/devices/system/memory/auto_online_blocks");
    vm.home.refuses(&format!("fork {vm} --memory 512M --name ungrown"), "memory");
    assert!(!vm.home.names("ls").contains(&"ungrown".into()));
}

#[test]
#[ignore = "waits out the boot deadline; make test-long runs it"]
fn a_kernel_that_never_starts_the_agent_fails_the_boot() {
    let (home, _disk_is_built) = (Home::linux(), warm());
    let mut boot = home.command("boot silent builtin --kernel");
    crate::common::refusal(boot.arg(crate::common::probe_image()), "its agent did not answer");
    assert!(!home.names("ls").contains(&"silent".into()));
}

#[test]
#[ignore = "needs over 1 GiB; make test-long runs it"]
fn linux_runs_on_many_vcpus_with_ram_on_both_sides_of_the_hole() {
    let vm = Home::linux().start_one("boot wide builtin --cpus 8 --memory 4G");
    let report =
        "nproc; grep -c '^1[0-9a-f]\\{8\\}-.*System RAM' /proc/iomem; md5sum < /dev/shm/data";
    let before = vm.sh(&format!("head -c 8m /dev/urandom > /dev/shm/data; {report}"));
    assert!(before.starts_with("8\n1\n"), "{before}");
    assert_eq!(vm.home.sh(&format!("run {}", vm.save()), report), before);
}
