//! What has changed in RAM: capturing it, and undoing it.
//!
//! A running VM pays nothing for this until its first capture. The host's page tables already say
//! which pages are the VM's own, device writes included. Rewinds may get them from the hypervisor.
#![expect(unsafe_code, reason = "reads RAM in place while the guest is stopped")]

use std::io::Write;
use std::sync::Arc;

use ramet_snapshot::stream::PageWriter;

use super::origin::Origin;
use super::pagemap::Pagemap;
use super::userfault::Userfault;
use crate::{PageSet, Ram, Result, host};

#[derive(Debug)]
pub struct History {
    ram: Arc<Ram>,
    pagemap: Pagemap,
    tracker: Option<Userfault>,
    tracking: bool,
    captures: u64,
    parent_is_blank: bool,
    /// Pages that may differ from the parent, as far as they have been looked for.
    pending: PageSet,
    origin: Option<Origin>,
    /// Whether it has gone back to its origin since the last capture.
    rewound: bool,
}

impl History {
    /// For RAM that started blank.
    pub fn new(ram: Arc<Ram>) -> Result<Self> {
        Ok(Self { parent_is_blank: true, ..Self::with_origin(ram, None)? })
    }

    pub(super) fn with_origin(ram: Arc<Ram>, origin: Option<Origin>) -> Result<Self> {
        Ok(Self {
            ram,
            pagemap: Pagemap::open().map_err(host("open /proc/self/pagemap"))?,
            tracker: Userfault::for_write_tracking().ok(),
            tracking: false,
            captures: 0,
            parent_is_blank: false,
            pending: PageSet::default(),
            origin,
            rewound: false,
        })
    }

    /// Writes every page that may differ from the parent. The parent is the last capture if that
    /// was `published`, and otherwise the same as last time.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn capture(&mut self, published: bool, to: impl Write) -> Result<()> {
        if published {
            self.pending = PageSet::default();
        }
        self.find_changes()?;
        let mut stream = PageWriter::new(to);
        let written = self.pending.ranges().try_for_each(|pages| {
            // SAFETY: the caller keeps all writers stopped.
            stream.write(pages.start, unsafe { &*self.ram.mapping.raw_bytes(&pages) })
        });
        written.and_then(|()| stream.finish()).map_err(host("write the guest's memory"))
    }

    pub fn can_rewind(&self) -> bool {
        self.origin.is_some()
    }

    /// Makes RAM equal to the snapshot that it was mapped from, which becomes its parent again.
    /// `by_vcpus` holds the pages that they have written since the last rewind, if that is known.
    /// Returns the pages that are no longer private.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn rewind(&mut self, by_vcpus: Option<Vec<u64>>) -> Result<PageSet> {
        let (by_vmm, origin) = (self.ram.journal.take(), self.origin.as_mut());
        let scan =
            || self.pagemap.private(&self.ram.mapping).map(|all| all.ranges().flatten().collect());
        let written = by_vcpus.map_or_else(scan, Ok).map_err(host("scan memory"))?;
        let written = written.into_iter().chain(by_vmm.ranges().flatten());
        (self.pending, self.rewound) = (PageSet::default(), true);
        *self.ram.discarded.lock().expect("no holder panics") = PageSet::default();
        // SAFETY: the caller's promise.
        unsafe { origin.expect("the caller asks can_rewind first").rewind(&self.ram, written) }
    }

    fn find_changes(&mut self) -> Result<()> {
        let mapping = &self.ram.mapping;
        // Tracking costs a fault for each page written after it starts. A clone has few private
        // pages, so it starts only once captures repeat.
        if !self.tracking && (self.origin.is_none() || self.captures > 0) {
            let start =
                |tracker: &Userfault| tracker.track_writes(mapping.raw_bytes(&mapping.pages()));
            self.tracking = self.tracker.as_ref().is_some_and(|tracker| start(tracker).is_ok());
        }
        self.captures += 1;
        let found = match self.tracking {
            true => self.pagemap.take_written(mapping),
            false => self.pagemap.private(mapping),
        };
        self.pending.add_all(&found.map_err(host("scan memory"))?);
        // Pages that were unchanged since the last capture may still differ from the origin.
        if std::mem::take(&mut self.rewound) && self.tracking {
            self.pending.add_all(&self.pagemap.private(mapping).map_err(host("scan memory"))?);
        }
        self.pending.add_all(&mapping.shared_pages());
        let mut discarded = self.ram.discarded.lock().expect("no holder panics");
        let discarded = std::mem::take(&mut *discarded);
        // A booting guest reports all its free RAM, which is as zero as it ever was.
        if !std::mem::take(&mut self.parent_is_blank) {
            self.pending.add_all(&discarded);
        }
        Ok(())
    }
}
