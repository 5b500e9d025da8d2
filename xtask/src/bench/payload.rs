//! What the contenders boot: `probe`, or Linux.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use ramet_guest::{Initramfs, KernelCache};
use ramet_manager::{Exec, Guest, Ramet, Shape};

use super::workload::{FILL, Question};

/// A peer's kernel and root, and Ramet's warmed snapshot.
pub const LINUX_FILES: [&str; 3] = ["vmlinux", "initrd", "snapshot"];

/// With no agent, the least that a peer's guest can do: for each line, one process and an answer.
const INIT: &str = "#!/bin/busybox sh
/bin/busybox stty -echo
echo ok
while read -r _; do /bin/busybox true; echo ok; done
";

#[derive(Clone)]
pub struct Payload {
    pub kernel: PathBuf,
    /// Only Linux has one. It says `ok` once it listens.
    pub initrd: Option<PathBuf>,
    /// A read-only root file system.
    pub disk: Option<PathBuf>,
    /// What the guest does before its snapshot.
    pub warm_up: Vec<Question>,
}

impl Payload {
    pub const CMDLINE: &str = "console=ttyS0 quiet panic=-1 reboot=t pci=off no_timer_check";

    /// For a VMM whose disk is on PCI.
    pub fn cmdline_with_pci() -> String {
        Self::CMDLINE.replace(" pci=off", "")
    }

    pub fn probe(scratch: &Path) -> Result<Self> {
        let kernel = scratch.join("probe.elf");
        fs::write(&kernel, ramet_probe::IMAGE)?;
        Ok(Self { kernel, initrd: None, disk: None, warm_up: vec![Question::new(FILL, None)] })
    }

    /// `folder` has been through [`gather_linux`].
    pub fn linux(folder: &Path) -> Self {
        let [kernel, initrd, _] = LINUX_FILES.map(|name| folder.join(name));
        Self { kernel, initrd: Some(initrd), disk: None, warm_up: vec![Question::PING] }
    }
}

/// Fills `folder` with [`LINUX_FILES`]. All get the same kernel and BusyBox, in 512 MiB.
pub fn gather_linux(ramet: &Ramet, folder: &Path) -> Result<()> {
    let [kernel, initrd, snapshot] = LINUX_FILES.map(|name| folder.join(name));
    let name = "gathered".parse()?;
    let guest = Guest::Linux { image: "builtin".into(), kernel: None };
    ramet.boot(&name, &guest, &Shape::default(), Default::default())?;
    let warm = ramet.exec(&name, Exec { argv: vec!["true".into()], ..Default::default() });
    let saved =
        warm.and_then(|process| process.output()).and_then(|_| ramet.save(&name, &name, false));
    ramet.remove(&name, true).and(saved)?;
    ramet.export(&name, &mut File::create(snapshot)?)?;

    let stock = KernelCache::new(&ramet.config().cache_folder(), None, &|_| {})?.obtain()?;
    fs::copy(stock.kernel(), kernel)?;
    let mut root = Initramfs::new()?;
    root.file("/bin/busybox", 0o755, &fs::read(stock.busybox())?)?;
    root.file("/init", 0o755, INIT.as_bytes())?;
    Ok(fs::write(initrd, root.finish()?)?)
}
