//! What has changed in RAM: capturing it, and undoing it.
//!
//! A running VM pays nothing for this until its first capture. The host's page tables already say
//! which pages are the VM's own, device writes included.
#![expect(unsafe_code, reason = "reads and writes RAM in place while the guest is stopped")]

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use ramet_snapshot::Chain;
use ramet_snapshot::stream::PageWriter;

use super::pagemap::Pagemap;
use super::userfault::Userfault;
use super::{Mapping, restore};
use crate::{PageSet, Plan, Ram, Result, host};

/// A private page stays warm for this many episodes after its last change.
const WARM_EPISODES: usize = 8;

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
}

/// The snapshot that RAM is mapped from.
#[derive(Debug)]
struct Origin {
    chain: Arc<Chain>,
    plan: Plan,
    /// A second mapping that nothing writes to, made at the first rewind.
    pristine: Option<Mapping>,
    episodes: VecDeque<PageSet>,
}

impl History {
    /// For RAM that started blank.
    pub fn new(ram: Arc<Ram>) -> Result<Self> {
        Ok(Self { parent_is_blank: true, ..Self::with_origin(ram, None)? })
    }

    pub(super) fn with_origin(ram: Arc<Ram>, origin: Option<(Arc<Chain>, Plan)>) -> Result<Self> {
        let origin =
            origin.map(|(chain, plan)| Origin { chain, plan, pristine: None, episodes: [].into() });
        Ok(Self {
            ram,
            pagemap: Pagemap::open().map_err(host("open /proc/self/pagemap"))?,
            tracker: Userfault::for_write_tracking().ok(),
            tracking: false,
            captures: 0,
            parent_is_blank: false,
            pending: PageSet::default(),
            origin,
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
    /// Pages are copied back rather than dropped, so the next episode takes no fault on them.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn rewind(&mut self) -> Result<()> {
        let (layout, live) = (self.ram.layout(), &self.ram.mapping);
        let Origin { chain, plan, pristine, episodes } =
            self.origin.as_mut().expect("the caller asks can_rewind first");
        let pristine = match pristine {
            Some(pristine) => pristine,
            None => pristine.insert(restore::map(layout, chain, plan)?),
        };
        // No mapping holds these, so dropping one would show the layer below it.
        let copied: PageSet = plan.copied.iter().map(|extent| extent.pages.clone()).collect();
        let mut private = self.pagemap.private(live).map_err(host("scan memory"))?;
        private.add_all(&copied);

        let (mut changed, mut cold) = (PageSet::default(), PageSet::default());
        for page in private.ranges().flatten() {
            let pages = page..page + 1;
            // SAFETY: the caller keeps all other users of the live mapping stopped.
            let (now, then) = (unsafe { &mut *live.raw_bytes(&pages) }, pristine.bytes_mut(&pages));
            if now != then {
                now.copy_from_slice(then);
                changed.insert(pages);
            } else if !copied.contains(page) && !episodes.iter().any(|set| set.contains(page)) {
                cold.insert(pages);
            }
        }
        cold.ranges().for_each(|pages| live.discard(&pages));
        episodes.push_front(changed);
        episodes.truncate(WARM_EPISODES);

        // Write tracking may take some of these for unchanged since the last capture.
        self.pending = private;
        *self.ram.discarded.lock().expect("no holder panics") = PageSet::default();
        Ok(())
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
