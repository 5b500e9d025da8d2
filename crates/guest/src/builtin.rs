//! The root of the `builtin` image: BusyBox, three accounts and the usual folders.

use std::io;

use tar::{EntryType, Header};

const USER: u64 = 1000;
const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh
user:x:1000:1000:user:/home/user:/bin/sh
nobody:x:65534:65534:nobody:/:/bin/false
";
const GROUP: &str = "root:x:0:\ntty:x:5:\nuser:x:1000:\nnogroup:x:65534:\n";
/// Many clients run everything through `bash -c`.
const BASH: &str = "#!/bin/sh\nexec /bin/ash \"$@\"\n";
const FOLDERS: &str = "bin etc home mnt opt usr usr/local usr/local/bin var var/log";

pub fn layer(busybox: &[u8], applets: &[String]) -> io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    let special = [("root", 0o700, 0), ("home/user", 0o755, USER)];
    let shared = ["tmp", "var/tmp"].map(|path| (path, 0o1777, 0));
    let plain = FOLDERS.split(' ').map(|path| (path, 0o755, 0));
    for (path, mode, owner) in plain.chain(special).chain(shared) {
        tar.append_data(&mut header(EntryType::Directory, mode, owner, 0), path, io::empty())?;
    }
    for (path, mode, content) in [
        ("bin/busybox", 0o755, busybox),
        ("bin/bash", 0o755, BASH.as_bytes()),
        ("etc/passwd", 0o644, PASSWD.as_bytes()),
        ("etc/group", 0o644, GROUP.as_bytes()),
    ] {
        tar.append_data(&mut header(EntryType::Regular, mode, 0, content.len()), path, content)?;
    }
    let mut link = |path: &str, target| {
        tar.append_link(&mut header(EntryType::Symlink, 0o777, 0, 0), path, target)
    };
    for applet in applets.iter().filter(|applet| *applet != "bash") {
        link(&format!("bin/{applet}"), "busybox")?;
    }
    link("sbin", "bin")?;
    link("usr/bin", "../bin")?;
    link("usr/sbin", "../bin")?;
    link("var/run", "../run")?;
    tar.into_inner()
}

fn header(kind: EntryType, mode: u32, owner: u64, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(owner);
    header.set_gid(owner);
    header.set_mtime(0);
    header.set_size(size as u64);
    header
}
