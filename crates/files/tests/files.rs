//! Layers beside umoci, copies beside their source, and hostile archives.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ramet_files::{Entry, Kind, Reader, Writer, apply_layer, pack, pack_root, unpack};
use tempfile::tempdir;

fn file(path: impl Into<PathBuf>) -> Entry {
    Entry::new(path, Kind::File { size: 5 }, 0o644)
}

fn folder(path: &str) -> Entry {
    Entry::new(path, Kind::Folder, 0o755)
}

fn link(path: &str, target: impl Into<PathBuf>) -> Entry {
    Entry::new(path, Kind::Symlink(target.into()), 0o777)
}

fn hard_link(path: &str, target: impl Into<PathBuf>) -> Entry {
    Entry::new(path, Kind::HardLink(target.into()), 0o644)
}

fn archive(entries: &[Entry]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new());
    for entry in entries {
        writer.append(entry, &b"hello"[..]).unwrap();
    }
    writer.finish().unwrap()
}

/// Everything about a tree. Times count only where an archive set them.
fn describe(root: &Path) -> BTreeMap<PathBuf, (Entry, u64)> {
    let mut packed = Vec::new();
    pack_root(root, &mut packed).unwrap();
    let mut reader = Reader::new(packed.as_slice());
    let mut tree = BTreeMap::new();
    while let Some(mut entry) = reader.next_entry().unwrap() {
        let mut content = Vec::new();
        std::io::copy(&mut reader, &mut content).unwrap();
        entry.mtime.tv_sec = entry.mtime.tv_sec.min(1_000_000);
        // umoci sets them in a different order each time.
        entry.xattrs.sort();
        tree.insert(
            entry.path.clone(),
            (entry, BuildHasherDefault::<DefaultHasher>::default().hash_one(content)),
        );
    }
    tree
}

fn run(folder: &Path, command: &[&str]) {
    let output = Command::new(command[0])
        .args(&command[1..])
        .current_dir(folder)
        .output()
        .expect(command[0]);
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn layers_come_out_as_umoci_unpacks_them() {
    assert!(rustix::process::geteuid().is_root(), "owners and device nodes need root");
    let mut capability = vec![0; 20];
    (capability[3], capability[4]) = (2, b'\n');
    let long = format!("long/{}/{}", "d".repeat(200), "f".repeat(250));
    let dated = |seconds, mut entry: Entry| {
        entry.mtime.tv_sec = seconds;
        entry
    };
    let layers = [
        archive(&[
            folder("./"),
            Entry { xattrs: vec![("user.old".into(), b"1".to_vec())], ..dated(100, folder("usr")) },
            dated(200, folder("usr/lib")),
            link("lib", "/usr/lib"),
            link("dangling", "made/later"),
            link("up", "../../.."),
            Entry { uid: 70_000, gid: 3_000_000, mode: 0o6755, ..dated(300, file("usr/setuid")) },
            Entry {
                xattrs: vec![
                    ("security.capability".into(), capability),
                    ("user.a".into(), b"x\ny\0".to_vec()),
                ],
                ..file("usr/ping")
            },
            hard_link("usr/pong", "usr/ping"),
            Entry::new("null", Kind::CharDevice { major: 1, minor: 3 }, 0o666),
            Entry::new("disk", Kind::BlockDevice { major: 259, minor: 300 }, 0o660),
            Entry::new("pipe", Kind::Fifo, 0o600),
            file(OsStr::from_bytes(b"caf\xe9\n")),
            file(&long),
            link("far", &long),
            file("gone/a/b"),
            file("opaque/old"),
            file("opaque/sub/old"),
            file("was-folder/x"),
            file("was-file"),
            file("again"),
        ]),
        archive(&[
            Entry { mode: 0o1777, ..dated(400, folder("usr")) },
            file("lib/through-link"),
            hard_link("linked", "lib/through-link"),
            file("dangling/x"),
            file("up/stays-inside"),
            file("../../also-inside"),
            file(".wh.gone"),
            file(".wh.never-was"),
            file("opaque/sub/new"),
            file("opaque/.wh..wh..opq"),
            file("opaque/newer"),
            file("was-folder"),
            folder("was-file"),
            Entry { mode: 0o600, ..file("again") },
            file(".wh.again"),
            file("usr/pong"),
            folder("fresh"),
            file("fresh/sub/kept"),
            file("fresh/sub/.wh.kept"),
            file("fresh/.wh..wh..opq"),
        ]),
    ];
    let work = tempdir().unwrap();
    let ours = work.path().join("ours");
    fs::create_dir(&ours).unwrap();
    run(work.path(), &["umoci", "init", "--layout", "image"]);
    run(work.path(), &["umoci", "new", "--image", "image:t"]);
    for layer in &layers {
        fs::write(work.path().join("layer.tar"), layer).unwrap();
        run(work.path(), &["umoci", "raw", "add-layer", "--image", "image:t", "layer.tar"]);
        apply_layer(layer.as_slice(), &ours).unwrap();
    }
    run(work.path(), &["umoci", "raw", "unpack", "--image", "image:t", "theirs"]);

    let (ours, theirs) = (describe(&ours), describe(&work.path().join("theirs")));
    assert_eq!(ours.keys().collect::<Vec<_>>(), theirs.keys().collect::<Vec<_>>());
    for (path, found) in &ours {
        assert_eq!(found, &theirs[path]);
    }
    assert_eq!(ours[Path::new("./usr/ping")].0.xattrs.len(), 2);
}

/// Files with holes at either end, with nothing else, and with more pieces than one header lists.
fn sparse_tree(root: &Path) {
    fs::create_dir(root).unwrap();
    let long = "n".repeat(150);
    for (name, pieces) in [("hole", 0..0), ("late", 30..31), ("start", 0..1), (&long, 1..30)] {
        let file = fs::File::create(root.join(name)).unwrap();
        file.set_len(30 << 16).unwrap();
        pieces
            .for_each(|at| file.write_all_at(format!("piece {at}").as_bytes(), at << 16).unwrap());
    }
}

#[test]
fn sparse_files_come_out_whole_in_every_form_and_keep_their_holes() {
    let work = tempdir().unwrap();
    let at = |path: &str| work.path().join(path);
    sparse_tree(&at("source"));
    for form in
        ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"]
    {
        run(work.path(), &["tar", "-cSf", "a.tar", "--format=pax", form, "-C", "source", "."]);
        let (layer, ours) = (fs::read(at("a.tar")).unwrap(), tempdir().unwrap());
        assert!(layer.len() < 1 << 20, "{form} made no holes");
        apply_layer(&layer[..], ours.path()).unwrap();
        assert_eq!(describe(ours.path()), describe(&at("source")), "{form}");
        assert!(ours.path().join("late").metadata().unwrap().blocks() < 128, "{form}");

        let (mut reading, mut skipping) = (Reader::new(&layer[..]), Reader::new(&layer[..]));
        while let Some(entry) = reading.next_entry().unwrap() {
            let mut content = Vec::new();
            reading.read_to_end(&mut content).unwrap();
            assert!(content == fs::read(at("source").join(&entry.path)).unwrap_or_default());
            assert_eq!(skipping.next_entry().unwrap(), Some(entry));
        }
        let from_guest = unpack(&layer[..], Some(Path::new("source/.")), &at("copy"));
        assert!(from_guest.unwrap_err().to_string().contains("sparse"));
    }

    let mut layer = fs::read(at("a.tar")).unwrap();
    let offset = layer.windows(9).position(|text| text == b"\n1966080\n").unwrap();
    layer[offset + 1] = b'9';
    let error = apply_layer(&layer[..], tempdir().unwrap().path()).unwrap_err();
    assert!(error.to_string().contains("sparse map is malformed"), "{error}");

    run(work.path(), &["umoci", "init", "--layout", "image"]);
    run(work.path(), &["umoci", "new", "--image", "image:t"]);
    run(work.path(), &["umoci", "raw", "add-layer", "--image", "image:t", "a.tar"]);
    run(work.path(), &["umoci", "raw", "unpack", "--image", "image:t", "theirs"]);
    assert_eq!(describe(&at("theirs")), describe(&at("source")));
}

#[test]
fn a_copy_keeps_modes_links_and_names_and_gnu_tar_reads_it() {
    let work = tempdir().unwrap();
    let source = work.path().join("source");
    let deep = source.join("n".repeat(150));
    fs::create_dir_all(&deep).unwrap();
    fs::write(deep.join(OsStr::from_bytes(b"\xff")), "bytes").unwrap();
    fs::write(source.join("tool"), vec![7; 700_000]).unwrap();
    fs::set_permissions(source.join("tool"), fs::Permissions::from_mode(0o751)).unwrap();
    fs::hard_link(source.join("tool"), source.join("twin")).unwrap();
    symlink("./a//b/.", source.join("link")).unwrap();
    fs::set_permissions(&deep, fs::Permissions::from_mode(0o750)).unwrap();

    let mut packed = Vec::new();
    pack(&source, &mut packed).unwrap();
    unpack(packed.as_slice(), Some(&source), &work.path().join("copy")).unwrap();
    assert_eq!(describe(&work.path().join("copy")), describe(&source));
    assert_eq!(work.path().join("copy/link").read_link().unwrap().as_os_str(), "./a//b/.");

    fs::write(work.path().join("a.tar"), &packed).unwrap();
    fs::create_dir(work.path().join("gnu")).unwrap();
    run(work.path(), &["tar", "-xpf", "a.tar", "-C", "gnu"]);
    assert_eq!(describe(&work.path().join("gnu/source")), describe(&source));
    run(work.path(), &["tar", "-cf", "b.tar", "--format=gnu", "source"]);
    unpack(fs::File::open(work.path().join("b.tar")).unwrap(), None, &work.path().join("back"))
        .unwrap();
    assert_eq!(describe(&work.path().join("back/source")), describe(&source));
}

#[test]
fn copies_land_where_cp_puts_them() {
    for (source, destination, expected) in [
        ("d", "new", "new/f"),
        ("d", "existing", "existing/d/f"),
        ("d/.", "existing", "existing/f"),
        ("d/.", "new", "new/f"),
        ("d/f", "new", "new"),
        ("d/f", "new/", "new/f"),
        ("d/f", "a/b/c", "a/b/c"),
        ("d/f", "existing", "existing/f"),
        ("d/f", "old-file", "old-file"),
    ] {
        let work = tempdir().unwrap();
        let at = |path| work.path().join(path);
        unpack(archive(&[file("d/f"), folder("existing")]).as_slice(), None, work.path()).unwrap();
        fs::write(at("old-file"), "old").unwrap();
        let mut packed = Vec::new();
        pack(&at(source), &mut packed).unwrap();
        unpack(packed.as_slice(), Some(&at(source)), &at(destination)).unwrap();
        assert_eq!(fs::read(at(expected)).unwrap(), b"hello", "{source} to {destination}");
    }
}

#[test]
fn a_hostile_archive_writes_nothing_outside_its_destination() {
    let work = tempdir().unwrap();
    let outside = work.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("secret"), "secret").unwrap();
    let before = describe(&outside);
    let cases = [
        (false, vec![file("top/../../outside/new")]),
        (false, vec![file("sibling")]),
        (false, vec![link("top/l", &outside), file("top/l/new")]),
        (false, vec![link("top/l", &outside), file("top/l/sub/new")]),
        (false, vec![link("top/l", &outside), Entry { mode: 0, ..folder("top/l") }]),
        (false, vec![link("top/l", &outside), hard_link("top/h", "top/l/secret")]),
        (false, vec![hard_link("top/h", "top/../../outside/secret")]),
        (false, vec![hard_link("top/h", outside.join("secret"))]),
        (false, vec![Entry::new("top/disk", Kind::BlockDevice { major: 8, minor: 0 }, 0o666)]),
        (true, vec![link("top/l", outside.join("secret")), file("top/l")]),
    ];
    for (index, (accepted, entries)) in cases.iter().enumerate() {
        let result = unpack(
            archive(entries).as_slice(),
            Some(Path::new("/top")),
            &work.path().join(format!("to{index}")),
        );
        assert_eq!(result.is_ok(), *accepted, "{entries:?}: {result:?}");
        assert_eq!(describe(&outside), before, "{entries:?}");
        assert_eq!(outside.join("secret").metadata().unwrap().nlink(), 1);
    }

    let planted = work.path().join("planted");
    unpack(archive(&[link("top", &outside)]).as_slice(), Some(Path::new("top")), &planted).unwrap();
    unpack(archive(&[file("top")]).as_slice(), Some(Path::new("top")), &planted).unwrap_err();
    assert_eq!(describe(&outside), before);
}

#[test]
fn a_copy_drops_set_id_bits() {
    let work = tempdir().unwrap();
    unpack(archive(&[Entry { mode: 0o6755, ..file("f") }]).as_slice(), None, work.path()).unwrap();
    assert_eq!(work.path().join("f").metadata().unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn damaged_archives_are_refused_with_a_reason() {
    let whole = archive(&[file("f")]);
    for (bytes, reason) in [
        (whole[..514].to_vec(), "cut off"),
        (whole[..300].to_vec(), "damaged"),
        (vec![b'x'; 2048], "not a tar archive"),
        (archive(&[file("n".repeat(2 << 20))]), "over 1 MiB"),
        (archive(&[file("d/.wh...")]), "names no file"),
        (archive(&[link("a", "a"), file("a/b")]), "symbolic links"),
    ] {
        let error =
            apply_layer(bytes.as_slice(), tempdir().unwrap().path()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

fn names_in(folder: &Path) -> Vec<PathBuf> {
    describe(folder).into_keys().skip(1).collect()
}

#[test]
fn an_entry_that_fails_leaves_the_old_file_and_nothing_else() {
    let cut_off = archive(&[file("f")])[..514].to_vec();
    for broken in [cut_off, archive(&[hard_link("f", "missing")])] {
        let work = tempdir().unwrap();
        unpack(broken.as_slice(), None, work.path()).unwrap_err();
        assert!(names_in(work.path()).is_empty());
        fs::write(work.path().join("f"), "old").unwrap();
        unpack(broken.as_slice(), None, work.path()).unwrap_err();
        assert_eq!(names_in(work.path()), [Path::new("./f")]);
        assert_eq!(fs::read(work.path().join("f")).unwrap(), b"old");
    }
}

#[test]
fn a_second_copy_replaces_every_kind_of_entry_and_leaves_no_other_name() {
    let pipe = Entry::new("pipe", Kind::Fifo, 0o640);
    let tree =
        archive(&[file("f"), hard_link("h", "f"), hard_link("h", "f"), link("l", "f"), pipe]);
    let work = tempdir().unwrap();
    unpack(tree.as_slice(), None, work.path()).unwrap();
    let first = describe(work.path());
    unpack(tree.as_slice(), None, work.path()).unwrap();
    assert_eq!(describe(work.path()), first);
    assert_eq!(first.len(), 5);
}

#[test]
fn a_fifo_that_is_the_destination_is_written_to_if_something_reads_it() {
    let work = tempdir().unwrap();
    run(work.path(), &["mkfifo", "pipe"]);
    let pipe = work.path().join("pipe");
    let copy = || unpack(archive(&[file("f")]).as_slice(), Some(Path::new("f")), &pipe);
    assert!(copy().unwrap_err().to_string().contains("nothing reads"));
    let mut reader = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    copy().unwrap();
    let mut received = [0; 5];
    reader.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"hello");
}

fn only_content(packed: &[u8]) -> Vec<u8> {
    let mut reader = Reader::new(packed);
    reader.next_entry().unwrap();
    let mut content = Vec::new();
    reader.read_to_end(&mut content).unwrap();
    content
}

#[test]
fn a_file_whose_stated_size_is_wrong_is_packed_by_its_content() {
    // Its environment is a file of several buffers' length, whose stated size is 0.
    let variables = (0..8).map(|index| (format!("V{index}"), "x".repeat(100_000)));
    let mut cat = Command::new("cat");
    let mut cat = cat.envs(variables).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    cat.stdin.as_mut().unwrap().write_all(b".").unwrap();
    cat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let long = format!("/proc/{}/environ", cat.id());
    for path in ["/proc/version", "/sys/devices/system/cpu/online", &long] {
        let mut packed = Vec::new();
        pack(Path::new(path), &mut packed).unwrap();
        assert!(only_content(&packed) == fs::read(path).unwrap(), "{path}");
    }
    cat.wait().unwrap();
}

/// Gives a file a new length as soon as the first of its content has been packed.
struct Resizer {
    file: fs::File,
    length: u64,
    packed: Vec<u8>,
}

impl Write for Resizer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.file.set_len(self.length)?;
        self.packed.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_file_that_grows_is_copied_as_it_was_and_one_that_shrinks_is_not_copied() {
    let work = tempdir().unwrap();
    let source = work.path().join("source");
    let destination = work.path().join("destination");
    let content = vec![7; 2 << 20];
    for (length, is_copied) in [(1 << 20, false), (3 << 20, true)] {
        fs::write(&source, &content).unwrap();
        fs::write(&destination, "old").unwrap();
        let file = fs::File::options().write(true).open(&source).unwrap();
        let mut output = Resizer { file, length, packed: Vec::new() };
        assert_eq!(pack(&source, &mut output).is_ok(), is_copied);
        let unpacked = unpack(output.packed.as_slice(), Some(&source), &destination);
        assert_eq!(unpacked.is_ok(), is_copied);
        assert!(fs::read(&destination).unwrap() == if is_copied { &content[..] } else { b"old" });
    }
}
