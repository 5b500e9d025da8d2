//! What released builds stored, which every later build must open.
//!
//! Each folder of `tests/stored` has a home and an archive. In the home, snapshot `parent` has
//! pages 0 to 3 filled with seed 1, and its `child` has 2 to 5 filled with seed 2. VM `sleeper` is
//! a hibernated clone that also gave page 9 seed 3. The archive is of `child`.
//!
//! A second home has the state files of Linux VMs, without their layers, which are too large to
//! keep. `linux/released.rs` runs such VMs whole.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use ramet_devices::virtio::{Balloon, Block, Console, Device, Net, Rng, check_section};
use ramet_devices::{Ioapic, Serial};
use ramet_hypervisor::kvm;
use ramet_snapshot::Sections;
use ramet_vmm::machine::DeviceList;
use serde_json::json;

use crate::common::{Home, stdout};

fn versions() -> Vec<PathBuf> {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    stored.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn unpack(archive: &Path) -> Home {
    let home = Home::native();
    stdout(Command::new("tar").arg("-xzf").arg(archive).current_dir(&home.path));
    home
}

#[test]
fn each_released_format_opens_whole() {
    for version in versions() {
        let home = unpack(&version.join("home.tar.gz"));
        home.ok("snapshot verify parent");
        home.ok("snapshot verify child");
        assert_eq!(home.json("snapshot inspect child")["parent"], "parent");
        let sleeper = home.inspect("sleeper");
        assert_eq!([&sleeper["state"], &sleeper["snapshot"]], ["hibernated", "parent"]);
    }
}

/// It needs a CPU like the one that the files were made on. `.ci/test` skips it on any other, and
/// says so.
#[test]
fn each_released_format_runs() {
    for version in versions() {
        let home = unpack(&version.join("home.tar.gz"));
        let seeds = |line: &str| {
            let mut console = home.attach(line);
            [1, 2, 5, 6, 9].map(|page| console.peek(page).unwrap().unwrap())
        };
        stdout(home.command("snapshot import copy").arg(version.join("child.ramet")));
        assert_eq!(seeds("run parent"), [1, 1, 0, 0, 0]);
        assert_eq!([seeds("run child"), seeds("run copy")], [[1, 2, 2, 0, 0]; 2]);
        home.ok("resume sleeper");
        assert_eq!(seeds("console sleeper"), [1, 2, 2, 0, 3]);
    }
}

#[test]
fn the_records_and_the_manifest_of_released_linux_vms_keep_their_meaning() {
    for version in versions() {
        let home = unpack(&version.join("linux-state.tar.gz"));
        let child = home.json("snapshot inspect child");
        let sleeper = home.inspect("sleeper");
        let base = home.inspect("base");
        for described in [&child, &sleeper, &base] {
            assert_eq!(described["image"], "builtin");
            assert_eq!(described["cpus"], 2);
            assert_eq!(described["memory_bytes"], 128 << 20);
            assert_eq!(described["max_memory_bytes"], 512 << 20);
            assert!(described["damaged"].as_str().unwrap().contains(".layer"), "{described}");
        }
        assert_eq!([&child["parent"], &sleeper["snapshot"]], ["parent"; 2]);
        assert_eq!(sleeper["cpu"]["quota_us"], 90_000);
        assert_eq!(sleeper["requested_ports"], json!([{"host": "127.0.0.1:0", "guest": 80}]));
        assert!(sleeper["network"].to_string().contains("example.test"), "{sleeper}");
        assert!(base["network"].is_null() && base["disk_bytes"] == 8u64 << 30, "{base}");
    }
}

#[test]
fn every_section_of_a_released_linux_vm_decodes_on_any_cpu() {
    for version in versions() {
        let home = unpack(&version.join("linux-state.tar.gz"));
        for manifest in ["snapshots/child/manifest", "vms/sleeper/manifest"] {
            let bytes = std::fs::read(home.path.join(manifest)).unwrap();
            let state = Sections::from_bytes(&bytes).unwrap();
            DeviceList::stored_in(&state).unwrap();
            for (kind, _) in state.versions() {
                decode(kind, &state);
            }
            assert!(state.versions().count() >= 10);
        }
    }
}

fn decode(kind: &str, state: &Sections) {
    let ioapic = Ioapic::new(drop);
    match kind {
        "snapshot" => _ = ramet_store::Manifest::from_sections(state).unwrap(),
        "kvm-model" | "kvm-cpus" => kvm::check_sections(state).unwrap(),
        "ioapic" => ioapic.load(state).unwrap(),
        "serial" => Serial::new(ioapic.line(0), Arc::new(|| ())).load(state).unwrap(),
        Block::NAME => check_section::<Block>(state).unwrap(),
        Console::NAME => check_section::<Console>(state).unwrap(),
        Net::NAME => check_section::<Net>(state).unwrap(),
        Rng::NAME => check_section::<Rng>(state).unwrap(),
        Balloon::NAME => check_section::<Balloon>(state).unwrap(),
        other => panic!("nothing decodes the section {other}"),
    }
}
