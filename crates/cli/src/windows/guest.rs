//! The snapshot of `probe` that `demo` and `doctor` work with, and what its RAM holds.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use ramet_bare::whp::Whp;
use ramet_bare::{BareVm, Boot, Layout, Snapshot};
use ramet_memory::GROWTH_STEP;
use ramet_probe::{Probe, Work};

/// The seed of the pattern that the snapshot holds.
pub const SEED: u64 = 1;
/// How many pages each clone writes its own pattern to, in the snapshot's RAM and in added RAM.
pub const OWN_PAGES: u64 = 512;

/// The job of every clone. It is the same for any RAM of 512 MiB or more.
pub fn work(layout: &Layout) -> Work {
    let usual = Work::default();
    Work { span: usual.span.min(layout.pages() / 2), ..usual }
}

/// Pages of the snapshot that have its pattern, and that the job does not touch.
pub fn spare_pages(layout: &Layout) -> Range<u64> {
    let first = work(layout).span;
    first..first + OWN_PAGES
}

/// Boots `probe`, fills the pages that clones use, and saves it. A clone can grow by one step.
pub fn boot_and_save(whp: &Whp, memory: u64, folder: &Path) -> Result<Snapshot> {
    Layout::plain(memory).check()?;
    let layout = Layout { capacity: memory + GROWTH_STEP, ..Layout::plain(memory) };
    ensure!(layout.check().is_ok(), "--memory must leave a clone 128 MiB to grow by, below 64 GiB");
    let filled = 0..spare_pages(&layout).end;

    let mut kernel = tempfile::tempfile()?;
    kernel.write_all(ramet_probe::IMAGE)?;
    let boot = Boot { kernel: &kernel, initrd: None, cmdline: "" };
    let mut probe = Probe::new(BareVm::boot(whp, layout, 1, boot)?);
    probe.fill(filled, SEED)?;
    Ok(probe.stream().save(folder)?)
}
