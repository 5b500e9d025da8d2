//! From the initramfs to a root that looks like Linux: modules, the disk and the usual mounts.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{Resource, Rlimit};

use crate::support::{Context, wait_for, warn};

/// How long a driver may take to find its device.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
pub const CGROUPS: &str = "/sys/fs/cgroup";
/// The mounts that all others but the root and the identity files lie under.
pub const TOP_MOUNTS: [&str; 4] = ["/dev", "/proc", "/sys", "/run"];
pub const DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/disk";
const NO_SUID_OR_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

#[derive(Clone, Copy, PartialEq)]
pub enum Root {
    Disk,
    Initramfs,
}

pub fn set_up() -> io::Result<Root> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let files = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, files).cannot("raise the limit on open files")?;
    mount("devtmpfs", "/dev", MountFlags::NOSUID, c"size=4m")?;
    mount("proc", "/proc", NO_SUID_OR_DEVICES, c"")?;
    mount("sysfs", "/sys", NO_SUID_OR_DEVICES, c"")?;
    // Files in memory cannot be killed, so these sizes together stay well short of all of it.
    mount("tmpfs", "/run", NO_SUID_OR_DEVICES, c"mode=755,size=20%")?;
    mount("tmpfs", "/dev/shm", NO_SUID_OR_DEVICES, c"mode=1777,size=50%")?;
    mount("devpts", "/dev/pts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    // Without this option, each move into a cgroup waits out an RCU grace period.
    mount("cgroup2", CGROUPS, NO_SUID_OR_DEVICES, c"favordynmods")
        .or_else(|_| mount("cgroup2", CGROUPS, NO_SUID_OR_DEVICES, c""))?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))
            .cannot(format_args!("link /dev/{name}"))?;
    }
    load_modules()?;

    let options = fs::read_to_string("/proc/cmdline").cannot("read the kernel command line")?;
    let diskless = options.split_ascii_whitespace().any(|option| option == "ramet.diskless");
    if !diskless {
        switch_root()?;
    }
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777)).cannot("open up /tmp")?;
    }
    Ok(if diskless { Root::Initramfs } else { Root::Disk })
}

/// What `folder` holds, in name order. A missing folder holds nothing.
pub fn sorted_entries(folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort_unstable();
    paths
}

fn mount(kind: &str, at: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(at).cannot(format_args!("create {at}"))?;
    rustix::mount::mount(kind, at, kind, flags, options).cannot(format_args!("mount {at}"))
}

fn load_modules() -> io::Result<()> {
    // From `linux/module.h`. Neither libc nor linux-raw-sys has it.
    const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
    for path in sorted_entries("/modules") {
        let is_compressed = path.extension().is_none_or(|extension| extension != "ko");
        let flags = if is_compressed { MODULE_INIT_COMPRESSED_FILE } else { 0 };
        // Not every machine needs every module. One that does fails later, with this on its console.
        if let Err(error) = rustix::system::finit_module(File::open(&path)?, c"", flags) {
            warn(format_args!("cannot load {}: {error}", path.display()));
        }
        fs::remove_file(path)?;
    }
    Ok(())
}

fn switch_root() -> io::Result<()> {
    wait_for(PROBE_TIMEOUT, || Path::new(DISK).exists().then_some(())).cannot("find the disk")?;
    fs::create_dir(NEW_ROOT)?;
    // With access times, a clone that only reads would still write to its disk. With
    // `discard`, the blocks of deleted files go back to the host.
    rustix::mount::mount(DISK, NEW_ROOT, "ext4", MountFlags::NOATIME, c"discard")
        .cannot("mount the disk")?;
    for old in TOP_MOUNTS {
        let new = PathBuf::from(format!("{NEW_ROOT}{old}"));
        if !new.symlink_metadata().is_ok_and(|status| status.is_dir()) {
            _ = fs::remove_file(&new);
            fs::create_dir(&new).cannot(format_args!("create {old} on the disk"))?;
        }
        mount_move(old, &new).cannot(format_args!("move {old} to the disk"))?;
    }
    rustix::process::chdir(NEW_ROOT)
        .and_then(|()| mount_move(".", "/"))
        .and_then(|()| rustix::process::chroot("."))
        .and_then(|()| rustix::process::chdir("/"))
        .cannot("switch to the disk")
}
