//! A guest's disk as the host stores it: when the host has no room, and when its files are damaged.

use crate::common::{Home, eventually};
use crate::{warm_clone, warm_in_emulated_host};

#[test]
fn a_vm_waits_while_the_hosts_disk_is_full_and_then_goes_on() {
    let script = include_str!("scripts/waiting_disk.sh");
    let said =
        Home::emulated().sh_on_host(&format!("SNAPSHOT={}\n{script}", warm_in_emulated_host()));
    let waiting = "running waiting: the host's disk is full";
    assert_eq!(said, format!("{waiting}\nwhole\nrunning\n{waiting}\nleft: []"));
}

#[test]
fn blocks_that_a_guest_frees_go_back_to_the_host_and_stay_out_of_snapshots() {
    let home = Home::linux();
    let vm = warm_clone();
    let used_mib =
        || -> u64 { home.sh_on_host(&format!("du -m vms/{vm}/disk | cut -f 1")).parse().unwrap() };
    // Direct writes keep the data out of the guest's memory, which a snapshot stores too.
    let write =
        "yes | dd of=/big bs=1M count=48 iflag=fullblock oflag=direct conv=fsync 2>/dev/null";
    vm.sh(&format!("{write}; echo kept > /kept"));
    assert!(used_mib() >= 48);

    vm.sh("rm /big");
    let snapshot = vm.save();
    assert!(used_mib() < 8, "{} MiB", used_mib());
    let stored = home.json(&format!("snapshot inspect {snapshot}"))["stored_bytes"].take();
    assert!(stored.as_u64().unwrap() < 24 << 20, "{stored}");
    let from_disk = "echo 3 > /proc/sys/vm/drop_caches; cat /kept /state";
    assert_eq!(home.sh(&format!("run {snapshot}"), from_disk), "kept\nwarm");
}

#[test]
fn a_damaged_disk_block_ends_the_vm_that_reads_it_and_its_file_is_named() {
    let home = Home::linux();
    let source = warm_clone();
    source.sh("yes | dd of=/big bs=1M count=8 iflag=fullblock oflag=direct conv=fsync 2>/dev/null");
    let snapshot = source.save();
    drop(source);
    let files = home.json(&format!("snapshot inspect {snapshot}"))["files"].take();
    let mut files = files.as_array().unwrap().iter().map(|file| file.as_str().unwrap());
    let top_layer = files.rfind(|file| file.ends_with(".layer")).unwrap();
    let vm = home.start_one(&format!("clone {snapshot}"));
    home.sh_on_host(&format!(
        "chmod u+w {top_layer}; echo n | dd of={top_layer} bs=1M seek=4 conv=notrunc 2>/dev/null"
    ));

    let read = home.command(&format!("exec {vm} -- grep -c n /big")).output().unwrap();
    assert!(read.stdout.is_empty(), "{read:?}");
    eventually("the VM has stopped", || vm.inspect()["state"] != "running");
    let reason = vm.inspect()["reason"].take();
    assert!(reason.as_str().unwrap().contains(top_layer.rsplit('/').next().unwrap()), "{reason}");
    home.ok(&format!("snapshot rm {snapshot}"));
}
