//! Real programs in Debian: the files that every contender gets, and what each makes of them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use ramet_guest::{Initramfs, KernelCache};

use super::payload::Payload;
use super::process;
use super::workload::Question;

/// As `run.sh` knows them.
pub const JOBS: [&str; 5] = ["numpy", "pytest", "git", "node", "cc"];
/// A peer's kernel, initramfs and disk, and Ramet's image.
pub const FILES: [&str; 4] = ["vmlinux", "initrd", "root.ext4", "root.tar"];

/// A peer's guest waits for the name of a job on COM1. Its clones share one read-only disk.
const INIT: &str = "#!/bin/busybox sh
b=/bin/busybox
$b mount -t devtmpfs dev /dev
for module in /modules/*; do $b insmod $module; done
$b mkdir /disk
until $b mount -t ext4 -o ro /dev/vda /disk 2>/dev/null; do $b sleep 0.1; done
$b mount -t devtmpfs dev /disk/dev
$b mount -t proc proc /disk/proc
$b mount -t tmpfs tmp /disk/tmp
$b stty -echo
echo ok
while read -r job; do $b chroot /disk /jobs/run $job </dev/null; done
";

/// Fills `folder` with [`FILES`]. The root file system is kept from an earlier run.
pub fn gather(folder: &Path, kernel_cache: &Path) -> Result<()> {
    let [kernel, initrd, disk, _] = FILES.map(|name| folder.join(name));
    if !disk.exists() {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("run"), include_str!("run.sh"))?;
        let mut shell = Command::new("sh");
        process::output(shell.args(["-ec", include_str!("build_root.sh")]).current_dir(folder))?;
    }
    let stock = KernelCache::new(kernel_cache, None, &|_| {})?.obtain()?;
    fs::copy(stock.kernel(), kernel)?;
    // The kernel unpacks one archive over the other: Ramet's has the drivers, and ours the init.
    let mut ours = Initramfs::new()?;
    ours.file("/bin/busybox", 0o755, &fs::read(stock.busybox())?)?;
    ours.file("/init", 0o755, INIT.as_bytes())?;
    Ok(fs::write(initrd, [stock.initramfs()?, ours.finish()?].concat())?)
}

pub fn image(folder: &Path) -> PathBuf {
    let [.., image] = FILES.map(|name| folder.join(name));
    image
}

/// What a peer boots. It runs the jobs in `warm_up` before its snapshot.
pub fn payload(folder: &Path, warm_up: &[&'static str]) -> Payload {
    let [kernel, initrd, disk, _] = FILES.map(|name| folder.join(name));
    let warm_up = warm_up.iter().copied().map(Question::job).collect();
    Payload { kernel, initrd: Some(initrd), disk: Some(disk), warm_up }
}
