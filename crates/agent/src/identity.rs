//! What tells one clone from another: randomness, the time, and its names.
//!
//! The files are in memory, mounted over their usual places and kept open, so that a new identity
//! costs no path lookup and no disk write.

use std::fmt::Write;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use ramet_protocol::control::Identity;
use ramet_protocol::link::GATEWAY;
use rustix::time::{ClockId, Timespec};

use crate::support::Context;
use crate::sys;

const HOSTNAME: &str = "/etc/hostname";
const HOSTS: &str = "/etc/hosts";
const MACHINE_ID: &str = "/etc/machine-id";
const RESOLVER: &str = "/etc/resolv.conf";
/// The files of the disk that are covered by a mount.
pub const MOUNT_POINTS: [&str; 4] = [HOSTNAME, HOSTS, MACHINE_ID, RESOLVER];
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const FOLDER: &str = "/run/ramet";
const OWN_ADDRESS: &str = "127.0.1.1\t";
/// The bytes of a UUID that have a dash before them.
const UUID_DASHES: [usize; 4] = [4, 6, 8, 10];
const MAX_HOSTS_SIZE: usize = 4 << 20;

pub struct IdentityFiles {
    random: File,
    hostname: File,
    hosts: File,
    machine_id: File,
    boot_id: File,
}

impl IdentityFiles {
    pub fn mount() -> io::Result<Self> {
        fs::create_dir_all(FOLDER).and(fs::create_dir_all("/etc")).cannot("create /etc")?;
        let bind_over =
            |at, text: &str| bind_over(Path::new(at), text).cannot(format_args!("mount {at}"));
        bind_over(RESOLVER, &format!("nameserver {GATEWAY}\n"))?;
        Ok(Self {
            random: File::open("/dev/urandom").cannot("open /dev/urandom")?,
            hostname: bind_over(HOSTNAME, "")?,
            hosts: bind_over(HOSTS, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n")?,
            machine_id: bind_over(MACHINE_ID, "")?,
            boot_id: bind_over(BOOT_ID, &fs::read_to_string(BOOT_ID)?)?,
        })
    }

    pub fn reseed(&self, entropy: [u8; 32]) -> io::Result<()> {
        sys::reseed(&self.random, entropy).cannot("reseed the kernel's random numbers")
    }

    pub fn set_identity(&self, identity: &Identity) -> io::Result<()> {
        let name = &identity.hostname;
        rustix::system::sethostname(name.as_bytes())
            .cannot(format_args!("set the hostname to {name:?}"))?;
        let length = usize::try_from(self.hosts.metadata()?.len()).unwrap_or(usize::MAX);
        let mut hosts = vec![0; length.min(MAX_HOSTS_SIZE)];
        self.hosts.read_exact_at(&mut hosts, 0).cannot("read /etc/hosts")?;
        rewrite(&self.hosts, &hosts_with_name(&hosts, name))
            .and_then(|()| rewrite(&self.hostname, format!("{name}\n").as_bytes()))
            .and_then(|()| rewrite(&self.machine_id, hex(identity.machine_id, &[]).as_bytes()))
            .and_then(|()| rewrite(&self.boot_id, hex(identity.boot_id, &UUID_DASHES).as_bytes()))
            .cannot("write the identity files")
    }
}

pub fn set_clock(since_epoch: Duration) -> io::Result<()> {
    let time = Timespec::try_from(since_epoch).map_err(io::Error::other)?;
    rustix::time::clock_settime(ClockId::Realtime, time).cannot("set the clock")
}

/// Mounts a file in memory that holds `text` over `target`, and returns it.
fn bind_over(target: &Path, text: &str) -> io::Result<File> {
    let source = Path::new(FOLDER).join(target.file_name().unwrap_or_default());
    fs::write(&source, text)?;
    // Images leave these files out, or make them links to nowhere.
    if !target.symlink_metadata().is_ok_and(|status| status.is_file()) {
        _ = fs::remove_file(target).or_else(|_| fs::remove_dir(target));
        File::create(target)?;
    }
    rustix::mount::mount_bind(&source, target)?;
    File::options().read(true).write(true).open(source)
}

fn rewrite(file: &File, text: &[u8]) -> io::Result<()> {
    file.write_all_at(text, 0)?;
    file.set_len(text.len() as u64)
}

/// Replaces our own line, and keeps those that workloads added.
fn hosts_with_name(old: &[u8], hostname: &str) -> Vec<u8> {
    let mut new = Vec::with_capacity(old.len() + 80);
    for line in old.split(|byte| *byte == b'\n') {
        if !line.is_empty() && !line.starts_with(OWN_ADDRESS.as_bytes()) {
            new.extend_from_slice(line);
            new.push(b'\n');
        }
    }
    new.extend_from_slice(format!("{OWN_ADDRESS}{hostname}\n").as_bytes());
    new
}

fn hex(id: [u8; 16], dashes_before: &[usize]) -> String {
    let mut text = String::with_capacity(40);
    for (index, byte) in id.iter().enumerate() {
        let dash = if dashes_before.contains(&index) { "-" } else { "" };
        _ = write!(text, "{dash}{byte:02x}");
    }
    text + "\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_new_hostname_keeps_the_hosts_that_workloads_added() {
        let new = super::hosts_with_name(b"127.0.1.1\told\n10.1.1.1 db", "new");
        assert_eq!(new, b"10.1.1.1 db\n127.0.1.1\tnew\n");
    }
}
