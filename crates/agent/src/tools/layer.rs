//! `apply-layer`: applies the image layer on stdin to the root disk.
#![allow(unsafe_code, reason = "unshare")]

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::mount::{MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use crate::support::Context;
use crate::{boot, identity};

pub fn apply() -> io::Result<()> {
    uncover_disk().cannot("uncover the root disk")?;
    let mut input = io::stdin().lock();
    let disk = File::open("/")?;
    let applied = ramet_files::apply_layer(&mut input, Path::new("/"));
    // A write that the host fails is not reported until it is waited for. It explains any other failure.
    if let Err(error) = rustix::fs::syncfs(&disk) {
        let why = io::Error::other(format!("{error}; the host's own disk is probably full"));
        return Err(why).cannot("write the image's disk");
    }
    applied.cannot("apply the layer")?;
    // The sender checks the layer's digest at its very end, so it must get there.
    io::copy(&mut input, &mut io::sink()).map(drop)
}

/// Leaves this process with the disk and nothing mounted on it. A second mount of the disk would not
/// do: a file cannot be replaced while it is a mount point anywhere in the caller's namespace.
fn uncover_disk() -> io::Result<()> {
    // SAFETY: the descriptor table, which is what makes `unshare` unsafe, is not among the flags.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    for mount in identity::MOUNT_POINTS.into_iter().chain(boot::TOP_MOUNTS) {
        // An earlier layer may have replaced the mount point, and the mount with it.
        while rustix::mount::unmount(mount, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {
        }
    }
    Ok(())
}
