//! Files that are damaged, cut short, or from another kind of host.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::common::{Home, eventually, refusal, stdout};
use crate::{FILLED, MODES, assert_clean, files_of, filled};

pub fn unprotect(path: &Path) -> File {
    std::fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    File::options().read(true).write(true).open(path).unwrap()
}

/// A negative offset is from the end.
pub fn flip(path: &Path, offset: i64) {
    let file = unprotect(path);
    let base = if offset < 0 { file.metadata().unwrap().len() } else { 0 };
    let (at, mut byte) = (base.strict_add_signed(offset), [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[!byte[0]], at).unwrap();
}

#[test]
fn damaged_state_or_index_stops_a_restore_and_a_damaged_page_stops_verify() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let (files, vm) =
        (files_of(&home, &snapshot), home.start_one(&format!("clone {}", filled(&home, ""))));
    for (file, offset) in [(&files[0], 3000), (&files[1], -80)] {
        flip(file, offset);
        home.refuses(&format!("clone {snapshot}"), "checksum");
        home.refuses(
            &format!("restore {vm} {snapshot}"),
            file.file_name().unwrap().to_str().unwrap(),
        );
        flip(file, offset);
    }
    vm.console().ping().unwrap();
    flip(&files[1], 4 << 20);
    for command in ["verify", "export"] {
        home.refuses(
            &format!("snapshot {command} {snapshot}"),
            "its pages do not match their checksum",
        );
    }
    drop(vm);
    assert_clean(&home);
}

#[test]
fn a_memory_file_that_is_cut_short_ends_its_vms_and_is_named() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let layer = files_of(&home, &snapshot).remove(1);
    let name = layer.file_name().unwrap().to_str().unwrap();
    let [mapped, copied, on_demand] =
        MODES.map(|mode| home.start_one(&format!("clone {snapshot} --restore-mode {mode}")));
    let consoles = [&mapped, &on_demand].map(|vm| (vm, vm.console()));
    unprotect(&layer).set_len(4 << 20).unwrap();

    home.refuses(&format!("clone {snapshot}"), &format!("{name}: it was cut short"));
    assert_eq!(copied.console().check(FILLED, 1).unwrap(), 0);
    for (vm, mut console) in consoles {
        assert!(console.check(FILLED, 1).is_err(), "no wrong byte is supplied");
        eventually("the VM has stopped", || vm.inspect()["state"] == "stopped");
        let reason = vm.inspect()["reason"].take();
        assert!(reason.as_str().unwrap().contains(name), "{reason}");
    }
}

/// The snapshot's one layer, its name, and an offset in it that lies within [`FILLED`].
fn filled_layer(home: &Home, snapshot: &str) -> (PathBuf, String, i64) {
    let layer = files_of(home, snapshot).remove(1);
    let name = layer.file_name().unwrap().to_str().unwrap().to_owned();
    let page = ramet_probe::page_bytes(FILLED.end / 2, 1);
    let bytes = std::fs::read(&layer).unwrap();
    let index = bytes.chunks(page.len()).position(|stored| stored == page).unwrap();
    (layer, name, (index * page.len() + 100).try_into().unwrap())
}

#[test]
fn no_mode_gives_a_guest_a_damaged_page() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let (layer, name, offset) = filled_layer(&home, &snapshot);
    drop(home.start_one(&format!("clone {snapshot}")));
    flip(&layer, offset);

    for mode in ["mmap", "copy"] {
        home.refuses(&format!("clone {snapshot} --restore-mode {mode}"), &name);
    }
    let vm = home.start_one(&format!("clone {snapshot} --restore-mode ondemand"));
    assert!(vm.console().check(FILLED, 1).is_err(), "no wrong byte is supplied");
    eventually("the VM has stopped", || vm.inspect()["state"] == "stopped");
    let reason = vm.inspect()["reason"].take();
    assert!(reason.as_str().unwrap().contains(&name), "{reason}");

    flip(&layer, offset);
    assert_eq!(home.attach(&format!("run {snapshot}")).check(FILLED, 1).unwrap(), 0);
}

#[test]
fn a_damaged_page_is_never_merged_into_a_new_layer() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let (layer, name, offset) = filled_layer(&home, &snapshot);
    let vm = home.start_one(&format!("clone {snapshot} --restore-mode copy"));
    let mut console = vm.console();
    flip(&layer, offset);

    // Each layer is larger than the last, so that sooner or later all of them are merged.
    let mut refusals = 0;
    for round in 1..=24 {
        console.fill(FILLED.end..FILLED.end + round * 300, round).unwrap();
        let save = home.command(&format!("snapshot save {vm} s{round}")).output().unwrap();
        if save.status.success() {
            home.refuses(&format!("snapshot verify s{round}"), &name);
        } else {
            let said = String::from_utf8_lossy(&save.stderr);
            assert!(said.contains(&name), "{said}");
            refusals += 1;
        }
    }
    assert!(refusals > 0, "no merge came to the damaged layer");
    assert_eq!(console.check(FILLED, 1).unwrap(), 0);
}

#[test]
fn a_file_that_changes_under_a_mapped_clone_reaches_no_snapshot_and_no_later_episode() {
    for is_cut in [false, true] {
        let home = Home::native();
        let snapshot = filled(&home, "");
        let (layer, name, offset) = filled_layer(&home, &snapshot);
        let vm = home.start_one(&format!("clone {snapshot}"));
        home.ok(&format!("restore {vm} {snapshot}"));
        if is_cut {
            unprotect(&layer).set_len(offset.cast_unsigned()).unwrap();
        } else {
            flip(&layer, offset);
        }
        home.refuses(&format!("snapshot save {vm} after"), &name);
        home.refuses(&format!("restore {vm} {snapshot}"), &name);
    }
}

#[test]
fn a_damaged_archive_is_refused_and_nothing_is_published() {
    let home = Home::native();
    let (snapshot, archive) = (filled(&home, ""), home.path.join("archive"));
    stdout(home.command(&format!("snapshot export {snapshot}")).arg(&archive));
    let import = |cause| refusal(home.command("snapshot import copy").arg(&archive), cause);
    flip(&archive, -1);
    import("checksum");
    unprotect(&archive).set_len(archive.metadata().unwrap().len() / 2).unwrap();
    import("cannot store the pages");
    std::fs::write(&archive, "hello").unwrap();
    import("not a Ramet archive");
    assert_eq!(home.names("snapshot ls"), [snapshot]);
    assert_clean(&home);
}

#[test]
fn a_snapshot_from_another_kind_of_host_is_refused_by_what_differs() {
    let home = Home::native();
    let manifest = files_of(&home, &filled(&home, "")).remove(0);
    let mut bytes = std::fs::read(&manifest).unwrap();
    let at = bytes.windows(4).rposition(|text| text == b"\x03kvm").unwrap();
    bytes[at + 1..at + 4].copy_from_slice(b"whp");
    let checksum = crc32fast::hash(&bytes[20..]);
    bytes[16..20].copy_from_slice(&checksum.to_le_bytes());
    let snapshot = &home.names("snapshot ls")[0];
    unprotect(&manifest).write_all_at(&bytes, 0).unwrap();
    home.refuses(&format!("clone {snapshot}"), "needs the whp hypervisor (this is kvm)");
    unprotect(&manifest).write_all_at(&[9], 8).unwrap();
    home.refuses(&format!("clone {snapshot}"), "format version 9");
}
