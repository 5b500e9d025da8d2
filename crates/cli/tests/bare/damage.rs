//! Files that are damaged, cut short, or from another kind of host.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use crate::common::{Home, eventually, refusal, stdout};
use crate::{FILLED, MODES, assert_clean, files_of, filled};

fn unprotect(path: &Path) -> File {
    std::fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    File::options().read(true).write(true).open(path).unwrap()
}

/// A negative offset is from the end.
fn flip(path: &Path, offset: i64) {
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
