//! `probe`, through the real binary, on this machine's KVM.
#![cfg(target_os = "linux")]

mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod cpu_limits;
mod cpu_state;
mod damage;
mod faults;
mod hints;
mod kills;
mod library;
mod lifecycle;
mod limits;
mod logs;
mod model;
mod modes;
#[expect(dead_code, reason = "bare guests have no images")]
#[path = "../linux/registry.rs"]
mod registry;
#[path = "../common/rewinding.rs"]
mod rewinding;
mod snapshots;
mod store;
mod stored;

use std::path::PathBuf;

use common::{Home, Vm};

const MODES: [&str; 3] = ["mmap", "copy", "ondemand"];
/// The pages that [`filled`] gives seed 1: 16 MiB.
const FILLED: std::ops::Range<u64> = 0..4096;

/// A snapshot of a 64 MiB guest with [`FILLED`] filled.
fn filled(home: &Home, flags: &str) -> String {
    let (vm, mut console) = home.boot_probe(&format!("--memory 64M {flags}"));
    console.fill(FILLED, 1).unwrap();
    vm.save()
}

/// The manifest, and then the layers.
fn files_of(home: &Home, snapshot: &str) -> Vec<PathBuf> {
    serde_json::from_value(home.json(&format!("snapshot inspect {snapshot}"))["files"].take())
        .unwrap()
}

fn proc_file(vm: &Vm, name: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{name}", vm.inspect()["pid"])).unwrap()
}

/// Checks that a home holds no VM, no process and no temporary file, and that `gc` agrees.
#[track_caller]
fn assert_clean(home: &Home) {
    for folder in ["vms", "tmp"] {
        let left: Vec<_> =
            std::fs::read_dir(home.path.join(folder)).into_iter().flatten().collect();
        assert!(left.is_empty(), "{left:?}");
    }
    common::eventually("no cgroup is left", || home.ok("gc --dry-run").is_empty());
}

#[test]
fn a_rewind_under_this_hosts_paging_is_exact() {
    rewinding::episodes(&Home::native(), common::scaled(200, 10_000));
}
