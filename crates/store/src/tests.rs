//! The store on a temporary folder, with made-up snapshots.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use ramet_core::{Id, Name, describe};
use ramet_hypervisor::Platform;
use ramet_memory::{Layout, RestoreMode};
use ramet_snapshot::stream::PageWriter;
use ramet_snapshot::{PAGE_SIZE, Sections};

use super::archive::{self, Export};
use super::checked::CheckedLayers;
use super::sweep::{self, Mode, Report};
use super::*;

fn name(text: &str) -> Name {
    text.to_owned().try_into().unwrap()
}

/// Publishes a snapshot that has a layer for each of `fills`, which give page 0 and one more a value.
fn publish(store: &Store, name: &Name, initrd: &str, fills: &[u8]) -> Snapshot {
    let boot = BootFiles {
        kernel: Name::internal("kernel", "k"),
        initrd: Some(Name::internal("initrd", initrd)),
        cmdline: String::new(),
        stock: true,
    };
    let spec = Spec {
        vcpus: 1,
        cpu_model: Default::default(),
        layout: Layout::plain(64 << 20),
        boot,
        guest: GuestKind::Bare,
    };
    let staging = store.temporary.stage().unwrap();
    let mut pages = Pages::default();
    for fill in fills {
        let stream = stream_of(&[0, (*fill).into()], *fill);
        store.layers_in(&staging.folder).add_changes(&mut pages, &spec, &stream[..]).unwrap();
    }
    let manifest = Manifest {
        id: Id::random(),
        created: SystemTime::now(),
        parent: None,
        spec,
        platform: Platform {
            hypervisor: "kvm".into(),
            vendor: "any".into(),
            address_bits: 40,
            features: Vec::new(),
        },
        pages,
        stored_bytes: 0,
        pause_us: 0,
        flatten: false,
    };
    store.complete_snapshot(&staging, manifest, Sections::default(), 0).unwrap();
    store.snapshots.publish(&staging, name, IfTaken::Replace).unwrap();
    drop(staging);
    store.snapshot(name).unwrap()
}

fn stream_of(pages: &[u64], fill: u8) -> Vec<u8> {
    let mut stream = Vec::new();
    let mut writer = PageWriter::new(&mut stream);
    for page in pages {
        writer.write(*page, &[fill; PAGE_SIZE]).unwrap();
    }
    writer.finish().unwrap();
    stream
}

/// Changes a byte. Returns the file, and the modification time that it had.
fn damage(path: &Path, offset: u64) -> (File, SystemTime) {
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0xee], offset).unwrap();
    (file, modified)
}

#[test]
fn a_file_is_checked_before_it_is_mapped_after_a_change_or_a_reboot_and_not_otherwise() {
    let home = tempfile::tempdir().unwrap();
    let mut store = Store::new(home.path());
    let layer = publish(&store, &name("s"), "a", &[1]).paths().remove(1);
    let map = |store: &Store| store.snapshot(&name("s")).unwrap().ram_files(RestoreMode::Mmap);
    let (file, modified) = damage(&layer, 5);
    let refusal = describe(&map(&store).unwrap_err());
    assert!(refusal.contains(layer.to_str().unwrap()), "{refusal}");

    // As when the disk itself has changed the byte.
    file.set_modified(modified).unwrap();
    assert!(map(&store).is_ok(), "it is not checked again");
    store.checked = Arc::new(CheckedLayers::after_reboot(home.path()));
    assert!(map(&store).is_err());
}

#[test]
fn damage_that_verify_has_found_is_not_mapped_afterwards() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::new(home.path());
    let snapshot = publish(&store, &name("s"), "a", &[1]);
    let (file, modified) = damage(&snapshot.paths()[1], 5);
    file.set_modified(modified).unwrap();
    assert!(snapshot.verify().is_err());
    assert!(snapshot.ram_files(RestoreMode::Mmap).is_err());
}

#[test]
fn a_damaged_flattened_file_is_built_again_but_never_from_a_damaged_layer() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::new(home.path());
    let snapshot = publish(&store, &name("s"), "a", &[1, 2]);
    assert!(snapshot.manifest.flatten);
    let first_byte = || {
        let mut byte = [0];
        let files = snapshot.ram_files(RestoreMode::Mmap)?;
        files[0].file.read_exact_at(&mut byte, 0).unwrap();
        Result::Ok(byte[0])
    };
    assert_eq!(first_byte().unwrap(), 2);
    let [_, _, upper, flattened] = &snapshot.paths()[..] else { panic!("there are four files") };
    damage(flattened, 0);
    assert_eq!(first_byte().unwrap(), 2);
    damage(flattened, 0);
    damage(upper, 0);
    assert!(first_byte().is_err());
    assert!(archive::export(&store, &name("s"), Export::Archive, &mut Vec::new()).is_err());
}

#[test]
fn a_sweep_takes_only_what_ramet_made_and_no_longer_needs() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::new(home.path());
    let [old, current] = ["old", "current"].map(|key| Name::internal("image-1", key));
    publish(&store, &old, "old", &[1]);
    publish(&store, &current, "new", &[1]);
    publish(&store, &name("mine"), "old", &[1]);
    let pin = store.pin_snapshot(&old, &name("server")).unwrap();

    let in_use = store.temporary.stage().unwrap();
    let abandoned = store.temporary.claim(Id::random()).unwrap().path.clone();
    let strangers =
        ["tmp/notes/a", "tmp/ramet-notes/a", "blobs/mine", &format!("tmp/{}/a", Id::random())]
            .map(|path| home.path().join(path));
    for path in &strangers {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        File::create(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }

    let mut report = Report { mode: Mode::Repair, lines: Vec::new() };
    for folder in sweep::abandoned_folders(&store).unwrap() {
        folder.delete(&mut report);
    }
    let initrd = Name::internal("initrd", "new");
    let needed = sweep::sweep_snapshots(&store, Some(&initrd), &mut report).unwrap();
    sweep::sweep_boot_files(&store, &needed.unwrap(), &mut report).unwrap();

    assert_eq!(report.lines.len(), 2, "{report:?}");
    assert_eq!(store.snapshots.names().unwrap(), [current, pin, name("mine")]);
    assert!(!abandoned.exists() && in_use.folder.path.exists());
    assert!(strangers.iter().all(|path| path.exists()));
}

#[test]
fn an_entry_that_is_no_snapshot_is_damaged_and_can_be_removed() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::new(home.path());
    fs::create_dir_all(home.path().join("snapshots/folder")).unwrap();
    fs::write(home.path().join("snapshots/file"), "").unwrap();
    for entry in [name("folder"), name("file")] {
        assert!(matches!(store.snapshot(&entry), Err(Error::Data { .. })));
        store.snapshots.remove(&entry).unwrap();
        assert!(matches!(store.snapshot(&entry), Err(Error::NotFound { .. })));
    }
}

#[test]
fn a_damaged_kernel_is_refused_until_it_is_stored_again() {
    let home = tempfile::tempdir().unwrap();
    let files = Store::new(home.path()).boot_files;
    let kernel = Name::internal("file", "kernel");
    let put = || files.put(&kernel, 6, &mut &b"kernel"[..]).unwrap();
    put();
    assert!(files.contains(&kernel));

    damage(&files.path.join(kernel.as_str()), 3);
    assert!(!files.contains(&kernel));
    assert!(describe(&files.open(&kernel).unwrap_err()).contains("checksum"));
    put();
    assert_eq!(std::io::read_to_string(files.open(&kernel).unwrap()).unwrap(), "kernel");
}
