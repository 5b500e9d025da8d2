//! Clones learn which pages to bring in, and no hint changes what a guest sees.

use std::path::PathBuf;

use ramet_probe::Work;

use crate::common::{Home, eventually};
use crate::{FILLED, assert_clean, files_of, filled};

const WORK: Work = Work { variant: 0, seed: 0, reads: 1024, writes: 1024, span: FILLED.end };

/// Runs a clone that does `work`, and returns the hint that it leaves. On a busy host, one may be
/// killed before it has.
fn teach(home: &Home, snapshot: &str, mode: &str, work: Work) -> PathBuf {
    let hint = files_of(home, snapshot)[0].with_file_name(format!("{mode}.hint"));
    eventually("there is a hint", || {
        std::fs::write(&hint, "").unwrap();
        home.attach(&format!("run {snapshot} --restore-mode {mode}")).work(work).unwrap();
        assert_clean(home);
        hint.metadata().unwrap().len() > 1024
    });
    hint
}

#[test]
fn a_clone_is_given_what_the_last_one_wrote_until_that_stops_fitting() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    for mode in ["mmap", "ondemand"] {
        let hint = teach(&home, &snapshot, mode, WORK);
        let idle = home.start_one(&format!("clone {snapshot} --restore-mode {mode}"));
        eventually("its pages are there", || idle.private_bytes() > WORK.writes << 12);
        eventually("the hint is cleared", || hint.metadata().unwrap().len() == 0);
        assert_eq!(idle.console().check(FILLED, 1).unwrap(), 0);
        let child = home.json(&format!("snapshot inspect {}", idle.save()));
        assert!(child["stored_bytes"].as_u64().unwrap() < 32 << 12, "{child}");
    }
}

#[test]
fn a_hint_that_is_damaged_or_is_another_snapshots_changes_nothing() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let larger = {
        let (vm, mut console) = home.boot_probe("--memory 256M");
        // A hint leaves out fresh memory, so each 2 MiB gets a page of data.
        (0..60_000).step_by(512).for_each(|page| console.poke(page, 1).unwrap());
        vm.save()
    };
    for mode in ["mmap", "ondemand"] {
        let foreign = teach(&home, &larger, mode, Work { span: 60_000, ..WORK });
        let (foreign, hint) =
            (std::fs::read(foreign).unwrap(), teach(&home, &snapshot, mode, WORK));
        for bytes in [&foreign[..], &foreign[..500], &[0xff; 1 << 20]] {
            std::fs::write(&hint, bytes).unwrap();
            let vm = home.start_one(&format!("clone {snapshot} --restore-mode {mode}"));
            assert_eq!(vm.console().check(FILLED, 1).unwrap(), 0);
        }
    }
}
