//! Real images, from a real registry and from files.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use ramet_files::{Entry, Kind, Reader, Writer};

use crate::common::{Home, eventually, refusal, scaled, scratch, stdout};
use crate::registry::{Registry, flip, shell};

const SERVER: &str = r#"
import os, socket
server = socket.create_server(("127.0.0.1", 80))
while True:
    client, _ = server.accept()
    client.recv(4096)
    facts = (socket.gethostname(), os.getuid(), os.getcwd(), os.environ["A"], os.getxattr("/data/kept", "user.a"))
    client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + repr(facts).encode())
    client.close()
"#;

/// Debian with Python. The short one has no shell.
fn debian() -> PathBuf {
    let (variant, packages) = scaled(("extract", "python3-minimal"), ("minbase", "python3"));
    let name = format!("debian-{variant}.tar");
    let make =
        format!("mmdebstrap --quiet --variant={variant} --include={packages} bookworm new-{name}");
    shell(scratch(), &format!("[ -e {name} ] || {{ {make} && mv new-{name} {name}; }}"));
    scratch().join(name)
}

fn write_layer(path: &Path, entries: &[Entry]) {
    let mut writer = Writer::new(std::fs::File::create(path).unwrap());
    entries.iter().for_each(|entry| writer.append(entry, std::io::repeat(b'x')).unwrap());
    writer.finish().unwrap();
}

fn file(path: &str, size: u64) -> Entry {
    Entry::new(path, Kind::File { size }, 0o644)
}

fn folder(path: &str) -> Entry {
    Entry::new(path, Kind::Folder, 0o755)
}

fn listing(tar: &[u8]) -> Vec<(Entry, Vec<u8>)> {
    let mut reader = Reader::new(tar);
    let next = || {
        let (entry, mut content) = (reader.next_entry().unwrap()?, Vec::new());
        reader.read_to_end(&mut content).unwrap();
        Some((entry, content))
    };
    std::iter::from_fn(next).collect()
}

/// Empty until the guest's server listens.
fn get(address: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    _ = stream
        .write_all(b"GET / HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut answer));
    answer
}

#[test]
fn a_python_server_from_a_registry_answers_in_eight_clones_through_published_ports() {
    let (home, registry, work) = (Home::linux(), Registry::start(), tempfile::tempdir().unwrap());
    let kept = Entry {
        uid: 70_000,
        mode: 0o4755,
        xattrs: vec![("user.a".into(), b"b".into())],
        ..file("data/kept", 3)
    };
    let lower = [
        folder("data"),
        kept,
        Entry::new("data/twin", Kind::HardLink("data/kept".into()), 0),
        Entry::new("data/null", Kind::CharDevice { major: 1, minor: 3 }, 0o666),
        file(&format!("data/{}", "n".repeat(200)), 1),
        file("data/gone", 1),
        folder("data/opaque"),
        file("data/opaque/old", 1),
    ];
    write_layer(&work.path().join("lower.tar"), &lower);
    write_layer(
        &work.path().join("upper.tar"),
        &[
            file("data/.wh.gone", 0),
            file("data/opaque/new", 1),
            file("data/opaque/.wh..wh..opq", 0),
        ],
    );
    std::os::unix::fs::symlink(debian(), work.path().join("debian.tar")).unwrap();
    shell(
        work.path(),
        "umoci init --layout l; umoci new --image l:t
         for layer in debian lower upper; do umoci raw add-layer --image l:t $layer.tar; done
         umoci config --image l:t --config.entrypoint python3 --config.cmd -V --config.env A=b --config.user 1234 --config.workingdir /data
         umoci raw unpack --image l:t root",
    );
    let image = registry.upload(work.path(), "l:t", "python:3");

    assert!(stdout(&mut registry.ramet(&format!("run {image}"))).starts_with("Python 3."));
    drop(registry);
    assert_eq!(home.ok(&format!("run {image} -- -c print(6*7)")), "42");
    let vm = home.start_one(&format!("boot python {image} -p 0:80"));
    for tree in scaled(&["data"][..], &["data", "usr"]) {
        let mut expected = Vec::new();
        ramet_files::pack(&work.path().join("root").join(tree), &mut expected).unwrap();
        let found = home.command(&format!("cp {vm}:/{tree} -")).output().unwrap().stdout;
        assert!(listing(&found) == listing(&expected), "/{tree} is not as umoci unpacks it");
    }

    stdout(home.command(&format!("exec -d -u 0 {vm} -- python3 -c")).arg(SERVER));
    let address = |vm: &serde_json::Value| vm["ports"][0]["host"].as_str().unwrap().to_owned();
    let own = address(&vm.inspect());
    eventually("the server listens", || !get(&own).is_empty());
    let snapshot = vm.save();
    assert_eq!(home.ok(&format!("run {image} -- -c print(__import__('os').getuid())")), "1234");
    home.ok(&format!("image rm {image}"));
    assert!(!home.names("image ls").contains(&image));
    home.refuses(&format!("run {image}"), "was not pulled");

    for clone in &home.start(&format!("clone {snapshot} -n 8 -p 0:80")) {
        let expected = format!("HTTP/1.0 200 OK\r\n\r\n('{clone}', 0, '/data', 'b', b'b')");
        assert_eq!(get(&address(&clone.inspect())), expected);
    }
}

#[test]
fn an_image_that_cannot_be_pulled_says_why_and_is_not_listed() {
    let (registry, work) = (Registry::start(), tempfile::tempdir().unwrap());
    shell(
        work.path(),
        "seq 100000 > numbers; tar -cf layer.tar numbers; umoci init --layout l; umoci new --image l:t
         umoci raw add-layer --image l:t layer.tar; umoci config --image l:t --tag arm --architecture arm64",
    );
    let (image, arm) = (
        registry.upload(work.path(), "l:t", "faulty:t"),
        registry.upload(work.path(), "l:arm", "faulty:arm"),
    );
    refusal(
        registry.ramet(&format!("run {image}")).env("DOCKER_CONFIG", work.path()),
        "refused anonymous access",
    );
    refusal(&mut registry.ramet(&format!("image pull {arm}")), "linux/arm64");
    refusal(&mut registry.ramet(&format!("image pull {image}x")), "was not found");
    flip(&registry.blobs()[0]);
    refusal(&mut registry.ramet(&format!("image pull {image}")), "corrupt");
    assert!(!Home::linux().names("image ls").iter().any(|name| name.contains("faulty")));
}

/// The most memory that a process has had, from the text of its `status`.
fn peak_mib(status: &str) -> f64 {
    let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<f64>().unwrap() / 1024.0
}

#[test]
fn an_import_takes_under_100_mib_and_one_that_is_cut_off_leaves_nothing() {
    let (home, registry, work) = (Home::linux(), Registry::start(), tempfile::tempdir().unwrap());
    let small =
        (0..scaled(100, 100_000)).map(|index| file(&format!("small/{}/{index}", index / 10), 1));
    let entries: Vec<_> = small.chain([file("large", scaled(64 << 20, 512 << 20))]).collect();
    write_layer(&work.path().join("first.tar"), &entries);
    shell(
        work.path(),
        "head -c 8M /dev/urandom > noise; tar -cf last.tar noise; umoci init --layout l; umoci new --image l:t
         for layer in first last; do umoci raw add-layer --image l:t $layer.tar; done",
    );
    registry.upload(work.path(), "l:t", "stalled:t");
    // The first layer shrinks to less than this, and has been applied when the last is asked for.
    let (address, stalled) = registry.stalling_after(6 << 20);
    let image = format!("{address}/stalled:t");
    let mut pull = registry.ramet(&format!("image pull {image}"));
    let mut pull = pull.stderr(Stdio::piped()).spawn().unwrap();
    let connection = loop {
        if let Ok(connection) = stalled.recv_timeout(Duration::from_millis(100)) {
            break connection;
        }
        assert!(pull.try_wait().unwrap().is_none(), "{:?}", pull.wait_with_output());
    };

    let unpacker = || {
        let vms = home.json("ls --json");
        vms.as_array().unwrap().iter().find(|vm| vm["image"] == *image).map(|vm| vm["pid"].clone())
    };
    let status = |pid: &dyn std::fmt::Display| format!("cat /proc/{pid}/status");
    let of_vmm = status(&unpacker().unwrap());
    let vmm =
        if home.is_emulated() { home.sh("host exec", &of_vmm) } else { shell(scratch(), &of_vmm) };
    let peaks = [peak_mib(&vmm), peak_mib(&shell(scratch(), &status(&pull.id())))];
    connection.shutdown(Shutdown::Both).unwrap();
    let output = pull.wait_with_output().unwrap();
    println!("the VMM and the command peaked at {peaks:.1?} MiB");
    assert!(peaks.iter().sum::<f64>() < 100.0);

    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(125) && said.contains("was cut off after"), "{said}");
    assert!(unpacker().is_none() && !home.names("image ls").contains(&image));
}

#[test]
#[ignore = "starts an emulated host of its own; make test-long runs it"]
fn a_pull_onto_a_full_disk_says_so_and_leaves_the_store_as_it_was() {
    let (home, registry, work) =
        (Home::emulated_apart(), Registry::start(), tempfile::tempdir().unwrap());
    let inside = |script: &str| home.sh("host exec", script);
    let snapshot = format!("{}/snapshot", registry.address);
    let saved = home.start_one("boot vm builtin").save();
    stdout(&mut registry.ramet_in(&home, &format!("snapshot push {saved} {snapshot}")));
    shell(work.path(), "mkdir root; head -c 24M /dev/urandom > root/noise");
    let pull_image = format!("image pull {}/root", work.path().display());

    // Blank disks are shared by all images of a size.
    let stored = || {
        (
            inside("find /store -type f ! -name filler ! -path '*_blank*' | sort"),
            home.ok("image ls"),
        )
    };
    let before = stored();
    for (free_mib, line, cause) in [
        (12, format!("snapshot pull pulled {snapshot}"), "No space left"),
        // There is no room for the unpacking VM's writes, and then none for the template.
        (12, pull_image.clone(), "disk is probably full"),
        (70, pull_image, "No space left"),
    ] {
        inside(&format!(
            "cd /store; rm -f filler; sync
             fallocate -l $(($(stat -f -c '%a * %S' .) - ({free_mib} << 20))) filler"
        ));
        refusal(&mut registry.ramet_in(&home, &line), cause);
        assert_eq!(stored(), before, "{line}, with {free_mib} MiB free");
    }
}

#[test]
fn a_root_file_system_is_unpacked_again_when_it_changes_and_must_fit_its_disk() {
    let (home, work) = (Home::linux(), tempfile::tempdir().unwrap());
    let (tar, size) = (work.path().join("root.tar"), scaled(20 << 20, 2100 << 20));
    write_layer(&tar, &[file("large", size), file("last", 1)]);
    home.refuses(&format!("boot small {} --disk 16M", tar.display()), "No space left");
    if scaled(false, true) {
        let vm = home.start_one(&format!("boot large {}", tar.display()));
        assert_eq!(
            listing(&home.command(&format!("cp {vm}:/last -")).output().unwrap().stdout)[0].1,
            b"x"
        );
    }

    let root = work.path().join("root");
    std::fs::create_dir(&root).unwrap();
    for version in scaled(&["1"][..], &["1", "2"]) {
        std::fs::write(root.join("version"), version).unwrap();
        let vm = home.start_one(&format!("boot folder {}", root.display()));
        assert_eq!(
            listing(&home.command(&format!("cp {vm}:/version -")).output().unwrap().stdout)[0].1,
            version.as_bytes()
        );
    }
}
