//! Layers, chains and archives.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use ramet_probe::{Work, page_at};

use crate::common::{Home, scaled, stdout};
use crate::{FILLED, MODES, files_of, filled, proc_file};

fn stored_pages(home: &Home, snapshot: &str) -> u64 {
    home.json(&format!("snapshot inspect {snapshot}"))["stored_bytes"].as_u64().unwrap() / 4096
}

#[test]
fn a_child_stores_only_what_changed_in_every_mode() {
    let home = Home::native();
    let parent = filled(&home, "");
    let layer = files_of(&home, &parent)[1].metadata().unwrap();
    assert!(layer.blocks() * 512 < 18 << 20, "zero pages take no room");
    assert_eq!(layer.permissions().mode() & 0o777, 0o400);
    for mode in MODES {
        let vm = home.start_one(&format!("clone {parent} --restore-mode {mode}"));
        let mut console = vm.console();
        console.fill(0..100, 2).unwrap();
        console.fill(100..200, 1).unwrap();
        console.fill(200..300, 0).unwrap();
        let child = vm.save();
        // The guest's own stack and counters change too.
        assert!((100..120).contains(&stored_pages(&home, &child)), "{mode}");
        assert_eq!(home.json(&format!("snapshot inspect {child}"))["parent"], parent);
        let mut clone = home.attach(&format!("run {child}"));
        assert_eq!(
            [(0..100, 2), (200..300, 0), (300..4096, 1)]
                .map(|(at, seed)| clone.check(at, seed).unwrap()),
            [0; 3]
        );
    }
}

#[test]
fn every_generations_write_is_in_the_last_and_the_chain_stays_short() {
    let (home, generations) = (Home::native(), scaled(20, 100));
    let mut snapshot = filled(&home, "");
    for generation in 0..generations {
        let vm = home.start_one(&format!("clone {snapshot}"));
        home.ok(&format!("snapshot rm {snapshot}"));
        vm.console().fill(generation * 20..generation * 20 + 20, 2 + generation).unwrap();
        snapshot = vm.save();
    }
    assert!(home.json(&format!("snapshot inspect {snapshot}"))["layers"].as_u64().unwrap() <= 8);
    let mut last = home.attach(&format!("run {snapshot}"));
    (0..generations).for_each(|generation| {
        assert_eq!(last.peek(generation * 20 + 19).unwrap(), Some(2 + generation))
    });
    assert_eq!(last.check(generations * 20..FILLED.end, 1).unwrap(), 0);
}

#[test]
fn scattered_changes_take_few_mappings_and_their_flattened_file_is_only_a_cache() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe("--memory 512M");
    vm.save();
    console
        .work(Work { reads: 20_000, writes: 20_000, span: 100_000, ..Default::default() })
        .unwrap();
    let (child, sum) = (vm.save(), console.sum(0..100_000).unwrap());
    for _ in 0..2 {
        let clone = home.start_one(&format!("clone {child}"));
        let maps = proc_file(&clone, "maps");
        assert!(
            maps.lines().filter(|line| line.contains(".layer") || line.contains(".flat")).count()
                <= 64
        );
        assert!(clone.private_bytes() < 3 << 20);
        let flat = files_of(&home, &child).pop().unwrap();
        assert_eq!(flat.extension().unwrap(), "flat");
        std::fs::remove_file(flat).unwrap();
        assert_eq!(clone.console().sum(0..100_000).unwrap(), sum);
    }
}

#[test]
fn layers_are_right_on_both_sides_of_the_hole() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe(&format!("--memory {} --cpus 2", scaled("4G", "64G")));
    let (hole, end) = (page_at(4 << 30).unwrap(), console.info().unwrap().pages);
    let ranges = [hole - scaled(600, 200_000)..hole + scaled(600, 200_000), end - 10..end];
    ranges.iter().for_each(|pages| console.fill(pages.clone(), 1).unwrap());
    vm.save();
    console.fill(hole - 5..hole + 5, 2).unwrap();
    console.fill(end - 2..end, 0).unwrap();
    let (child, sums) = (vm.save(), ranges.clone().map(|pages| console.sum(pages).unwrap()));
    for mode in MODES {
        let mut clone = home.attach(&format!("run {child} --restore-mode {mode}"));
        assert_eq!(ranges.clone().map(|pages| clone.sum(pages).unwrap()), sums, "{mode}");
    }
}

#[test]
fn replacing_or_removing_a_snapshot_harms_no_clone() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let clones =
        MODES.map(|mode| home.start_one(&format!("clone {snapshot} --restore-mode {mode}")));
    let writer = home.start_one(&format!("clone {snapshot}"));
    writer.console().fill(FILLED, 2).unwrap();
    home.refuses(&format!("snapshot save {writer} {snapshot}"), "already exists");
    home.ok(&format!("snapshot save {writer} {snapshot} --replace"));
    assert_eq!(home.attach(&format!("run {snapshot}")).check(FILLED, 2).unwrap(), 0);
    // The name is the same, and the snapshot is not, so this must not rewind.
    let stale = &clones[0];
    assert_eq!(stale.console().check(FILLED, 1).unwrap(), 0);
    home.ok(&format!("restore {stale} {snapshot}"));
    home.ok(&format!("snapshot rm {snapshot}"));
    assert_eq!(
        clones.each_ref().map(|clone| clone.console().peek(4000).unwrap()),
        [Some(2), Some(1), Some(1)]
    );
}

#[test]
fn an_archive_stands_alone_and_streams() {
    let (home, other) = (Home::native(), Home::native());
    let vm = home.start_one(&format!("clone {}", filled(&home, "")));
    vm.console().fill(0..10, 0).unwrap();
    let mut export = home.command(&format!("snapshot export {}", vm.save()));
    let mut export = export.stdout(std::process::Stdio::piped()).spawn().unwrap();
    assert_eq!(
        stdout(other.command("snapshot import copy").stdin(export.stdout.take().unwrap())),
        "copy"
    );
    assert!(export.wait().unwrap().success());
    other.ok("snapshot verify copy");
    let mut clone = other.attach("run copy");
    assert_eq!((clone.check(0..10, 0).unwrap(), clone.check(10..FILLED.end, 1).unwrap()), (0, 0));
}

#[test]
fn an_import_grants_itself_no_network_no_limit_and_no_page_merging() {
    let home = Home::native();
    let (snapshot, archive) =
        (filled(&home, "--mergeable --cpu-quota-us 5000"), home.path.join("a"));
    stdout(home.command(&format!("snapshot export {snapshot}")).arg(&archive));
    stdout(home.command("snapshot import copy").arg(&archive));
    home.refuses(&format!("clone {snapshot} --strict"), "mergeable");
    let info = home.start_one("clone copy --strict").inspect();
    assert!(info["network"].is_null() && info["cpu"]["quota_us"] == 100_000, "{info}");
}

#[test]
fn a_loop_of_rewinds_sees_what_other_commands_do_between_them() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let (api, vm) = (home.api(), home.start_one(&format!("clone {snapshot}")));
    let restore = || api.restore(&vm.name.parse()?, &snapshot.parse()?, Default::default());
    let rewound = || {
        let info = restore().unwrap();
        assert_eq!(vm.inspect()["generation_id"], info.generation_id);
        info.restore.unwrap().rewound
    };
    assert!(rewound() && rewound());
    home.ok(&format!("pause {vm}"));
    assert!(rewound() && vm.inspect()["state"] == "running");

    vm.console().poke(1, 7).unwrap();
    vm.save();
    assert!(rewound() && rewound());
    assert_eq!(home.attach(&format!("run {}", vm.save())).peek(1).unwrap(), Some(1));

    let (other, mut console) = home.boot_probe("--memory 64M");
    console.poke(1, 8).unwrap();
    assert!(rewound());
    home.ok(&format!("snapshot save {other} {snapshot} --replace"));
    assert!(!rewound() && rewound());
    assert_eq!(vm.console().peek(1).unwrap(), Some(8));
    home.ok(&format!("rm -f {vm}"));
    assert_eq!(restore().unwrap_err().kind(), ramet_manager::ErrorKind::NotFound);
}
