//! Real images, from a real registry and from files.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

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
