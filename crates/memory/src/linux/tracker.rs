//! What has changed in RAM: capturing it, and undoing it.
//!
//! A running VM pays nothing for this until its first capture. The host's page tables already say
//! which pages are the VM's own, device writes included. Rewinds may get them from the hypervisor.
#![expect(unsafe_code, reason = "reads RAM in place while the guest is stopped")]

use std::io::Write;
use std::sync::Arc;

use ramet_snapshot::stream::{Baseline, PageWriter};

use super::changes::{ChangeTracker, InitialContents};
use super::rewind::Rewinder;
use crate::error::{Result, cannot};
use crate::page_set::PageSet;
use crate::ram::Ram;

#[derive(Debug)]
pub struct RamTracker {
    ram: Arc<Ram>,
    tracker: ChangeTracker,
    /// Only RAM that is mapped from a snapshot has one.
    rewinder: Option<Rewinder>,
    captured_before: bool,
    parent_is_blank: bool,
    /// Pages that may differ from the parent, as far as they have been looked for.
    pending: PageSet,
}

impl RamTracker {
    /// For RAM that started blank.
    pub fn new(ram: Arc<Ram>) -> Result<Self> {
        let tracker = Self::restored(ram, InitialContents::default(), None)?;
        Ok(Self { parent_is_blank: true, ..tracker })
    }

    pub(super) fn restored(
        ram: Arc<Ram>,
        initial: InitialContents,
        rewinder: Option<Rewinder>,
    ) -> Result<Self> {
        let tracker = ChangeTracker::new(ram.mapping.clone(), initial);
        Ok(Self {
            ram,
            tracker: tracker.map_err(cannot("open /proc/self/pagemap"))?,
            rewinder,
            captured_before: false,
            parent_is_blank: false,
            pending: PageSet::default(),
        })
    }

    /// Writes every page that may differ from `baseline`.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn capture(&mut self, baseline: Baseline, to: impl Write) -> Result<()> {
        if baseline == Baseline::LastCapture {
            self.pending = PageSet::default();
        }
        self.find_changes()?;
        let mut stream = PageWriter::new(to);
        let written = self.pending.ranges().try_for_each(|pages| {
            // SAFETY: the caller keeps all writers stopped.
            stream.write(pages.start, unsafe { &*self.ram.mapping.raw_bytes(&pages) })
        });
        written.and_then(|()| stream.finish()).map_err(cannot("write the guest's memory"))
    }

    pub fn can_rewind(&self) -> bool {
        self.rewinder.is_some()
    }

    /// Makes RAM equal to the snapshot that it was mapped from, which becomes its parent again.
    /// `by_vcpus` holds the pages that they have written since the last rewind, if that is known.
    /// Returns the pages that are no longer private.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn rewind(&mut self, by_vcpus: Option<Vec<u64>>) -> Result<PageSet> {
        let rewinder = self.rewinder.as_mut().expect("the caller asks can_rewind first");
        let by_vmm = self.ram.journal.take();
        let by_vcpus = match by_vcpus {
            Some(pages) => pages,
            None => self.tracker.overwritten().map_err(cannot("scan memory"))?,
        };
        self.pending = PageSet::default();
        self.tracker.reset();
        self.ram.take_discarded();
        let written = by_vcpus.into_iter().chain(by_vmm.ranges().flatten());
        // SAFETY: the caller's promise.
        unsafe { rewinder.rewind(&self.ram, written) }
    }

    fn find_changes(&mut self) -> Result<()> {
        // Write protection costs a fault for each page written after it starts. A mapped clone has
        // few private pages, so for it that pays only once captures repeat.
        if self.rewinder.is_none() || self.captured_before {
            self.tracker.start_protecting();
        }
        self.captured_before = true;
        self.tracker.take_changes(&mut self.pending).map_err(cannot("scan memory"))?;
        self.pending.add_all(&self.ram.mapping.shared_pages());
        let discarded = self.ram.take_discarded();
        // A booting guest reports all its free RAM, which is as zero as it ever was.
        if !std::mem::take(&mut self.parent_is_blank) {
            self.pending.add_all(&discarded);
        }
        Ok(())
    }
}
