//! Finds the pages of RAM that may have changed, from the host's page tables.
//!
//! A page that the guest writes becomes private, but it need not stay so. Once it holds only zeros,
//! the kernel may map its shared zero page in its place: it does when it splits a huge page (from
//! Linux 6.12) and when KSM merges. It could as well leave nothing mapped. Whether the new entry
//! keeps the write-protect bit depends on the kernel, so nothing here relies on that bit for a page
//! that is not private. A page may have changed if it is
//!
//! - private, and not write-protected;
//! - no longer private, though it was at the last scan;
//! - the zero page, where an untouched page would show data from the snapshot.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ramet_snapshot::{Chain, Extent};

use super::pagemap::{AnonymousPages, Pagemap};
use super::userfault::Userfault;
use crate::mapping::Mapping;
use crate::page_set::PageSet;
use crate::runs::difference;

/// What RAM holds before the guest first runs. The default is all zeros.
#[derive(Debug, Default)]
pub struct InitialContents {
    /// The pages that were copied in from a snapshot, in ascending order.
    pub copied: Vec<Range<u64>>,
    /// The snapshot that all other pages show when they are first touched.
    pub backing: Option<Arc<Chain>>,
}

#[derive(Debug)]
pub struct ChangeTracker {
    mapping: Arc<Mapping>,
    initial: InitialContents,
    pagemap: Pagemap,
    userfault: Option<Userfault>,
    /// Whether RAM is registered with `userfault`, so that a scan can write-protect it.
    protecting: bool,
    /// The private pages at the last scan, in ascending order. Without one, changes count from the
    /// initial contents, and what is write-protected says nothing about those.
    last_private: Option<Vec<Range<u64>>>,
}

impl ChangeTracker {
    pub fn new(mapping: Arc<Mapping>, initial: InitialContents) -> io::Result<Self> {
        Ok(Self {
            mapping,
            initial,
            pagemap: Pagemap::open()?,
            userfault: Userfault::for_write_tracking().ok(),
            protecting: false,
            last_private: None,
        })
    }

    /// Has each scan write-protect RAM, where the host can, so that the next one reports fewer
    /// pages. The guest then takes a fault for each page that it writes.
    pub fn start_protecting(&mut self) {
        if !self.protecting
            && let Some(userfault) = &self.userfault
        {
            let all = self.mapping.raw_bytes(&self.mapping.pages());
            self.protecting = userfault.track_writes(all).is_ok();
        }
    }

    /// RAM holds its initial contents again.
    pub fn reset(&mut self) {
        self.last_private = None;
    }

    /// Adds the pages that may have changed since the last call, or since the initial contents.
    pub fn take_changes(&mut self, changed: &mut PageSet) -> io::Result<()> {
        let last_private = self.last_private.take();
        let scan = match self.protecting {
            true => self.pagemap.anonymous_and_protect(&self.mapping),
            false => self.pagemap.anonymous(&self.mapping),
        };
        let now = scan.inspect_err(|_| {
            // It may have protected some pages. The next scan starts afresh, and knows of none.
            insert_all(changed, last_private.iter().flatten().cloned());
        })?;
        let (was_private, written) = match &last_private {
            Some(last_private) => (last_private, &now.written),
            None => (&self.initial.copied, &now.private),
        };
        insert_all(changed, written.iter().cloned());
        insert_all(changed, difference(was_private, &now.private));
        insert_all(changed, self.zeros_over_data(&now));
        self.last_private = Some(now.private);
        Ok(())
    }

    /// The pages that may differ from the snapshot behind them, other than those copied in.
    pub fn overwritten(&self) -> io::Result<Vec<u64>> {
        let now = self.pagemap.anonymous(&self.mapping)?;
        Ok(now.private.iter().cloned().chain(self.zeros_over_data(&now)).flatten().collect())
    }

    fn zeros_over_data(&self, now: &AnonymousPages) -> Vec<Range<u64>> {
        let Some(snapshot) = &self.initial.backing else { return Vec::new() };
        let extents = now.zero.iter().flat_map(|pages| snapshot.extents(pages.clone()));
        extents.filter(Extent::is_stored).map(|extent| extent.pages).collect()
    }
}

fn insert_all(set: &mut PageSet, runs: impl IntoIterator<Item = Range<u64>>) {
    for pages in runs {
        set.insert(pages);
    }
}
