//! Snapshots as files: other processes, damage, and folders that are taken or removed.

#[expect(dead_code, reason = "its `main` reads the command line")]
#[path = "../../../../examples/bare_guest.rs"]
mod example;

use std::io::{Seek, SeekFrom, Write};
use std::process::Command;

use ramet_bare::Snapshot;
use ramet_hypervisor::whp::lazy::Registration;
use ramet_hypervisor::{Hypervisor, Vm};
use ramet_memory::GROWTH_STEP;
use ramet_probe::{address_of, page_at};

use crate::guest::{FILLED, Guest, SEED, Warm, probe_kernel, restore};
use crate::options;
use crate::spy::with_whp;

/// Makes a run of the test below its second process, and names the snapshot.
const SECOND_CLONE: &str = "RAMET_TEST_SECOND_CLONE";

fn restored_and_added_pages() -> [std::ops::Range<u64>; 2] {
    let added = page_at(GROWTH_STEP).unwrap();
    [FILLED, added..added + 1000]
}

/// Starts a grown clone, which must have no other clone's writes, and writes `seed` all over it.
fn start_and_write<H: Hypervisor>(hypervisor: &H, snapshot: &Snapshot, seed: u64) -> Guest<H::Vm> {
    let mut probe = restore(hypervisor, snapshot, GROWTH_STEP);
    for (pages, pristine) in restored_and_added_pages().into_iter().zip([SEED, 0]) {
        assert_eq!(probe.check(pages.clone(), pristine).unwrap(), 0);
        probe.fill(pages, seed).unwrap();
    }
    probe
}

fn assert_holds(probe: &mut Guest<impl Vm>, seed: u64) {
    for pages in restored_and_added_pages() {
        assert_eq!(probe.check(pages, seed).unwrap(), 0);
    }
}

/// WHP runs one VM in a process, so the test runs itself again for the second clone.
#[test]
fn two_clones_that_are_alive_at_once_share_no_write() {
    with_whp(|whp| {
        let modes = [Registration::Eager, Registration::Lazy]
            .map(|registration| whp.hypervisor().with_options(options(registration)));
        if let Some(folder) = std::env::var_os(SECOND_CLONE) {
            let snapshot = Snapshot::open(folder).unwrap();
            for hypervisor in &modes {
                assert_holds(&mut start_and_write(hypervisor, &snapshot, 2), 2);
            }
            return;
        }
        let warm = Warm::new(&modes[0]);
        for hypervisor in &modes {
            let mut first = start_and_write(hypervisor, &warm.snapshot, 1);
            let mut second = Command::new(std::env::current_exe().unwrap());
            second.args(["--exact", "snapshots::two_clones_that_are_alive_at_once_share_no_write"]);
            let output = second.env(SECOND_CLONE, warm.snapshot.folder()).output().unwrap();
            let said = String::from_utf8_lossy(&output.stdout);
            assert!(said.contains("ok. 1 passed"), "{said}");
            assert_holds(&mut first, 1);
        }
    });
}

#[test]
fn a_damaged_page_is_found_when_the_snapshot_is_opened() {
    with_whp(|whp| {
        let warm = Warm::new(&whp.hypervisor());
        let files = warm.snapshot.folder().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let layers: Vec<_> = files.filter(|path| !path.ends_with("manifest")).collect();
        let mut layer = std::fs::File::options().write(true).open(&layers[0]).unwrap();
        layer.seek(SeekFrom::Start(address_of(5))).unwrap();
        layer.write_all(b"damage").unwrap();
        let error = Snapshot::open(warm.snapshot.folder()).unwrap_err().to_string();
        assert!(error.contains("do not match their checksum"), "{error}");
    });
}

#[test]
fn a_clone_is_saved_whole_after_its_snapshot_has_moved_and_never_over_another() {
    with_whp(|whp| {
        let hypervisor = whp.hypervisor();
        let warm = Warm::new(&hypervisor);
        let mut probe = start_and_write(&hypervisor, &warm.snapshot, 3);
        probe.fill(FILLED, SEED).unwrap();
        let folder = warm.snapshot.folder();
        let error = probe.stream().save(folder).unwrap_err().to_string();
        assert!(error.ends_with("exists"), "{error}");

        for entry in folder.read_dir().unwrap() {
            let path = entry.unwrap().path();
            std::fs::rename(&path, path.with_extension("moved")).unwrap();
        }
        let child = warm.save(&mut probe);
        drop(probe);
        let mut probe = restore(&hypervisor, &Snapshot::open(child.folder()).unwrap(), 0);
        for (pages, seed) in restored_and_added_pages().into_iter().zip([SEED, 3]) {
            assert_eq!(probe.check(pages, seed).unwrap(), 0);
        }
    });
}

#[test]
fn the_example_gets_its_answer_from_a_clone() {
    #[cfg(windows)]
    let _turn = crate::spy::take_turn();
    let folder = tempfile::tempdir().unwrap();
    let answer = example::ask_a_clone(&probe_kernel(), &folder.path().join("new"), "peek 0");
    assert_eq!(answer.unwrap(), "ok 0\n");
}
