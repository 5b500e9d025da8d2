//! Takes RAM back to the snapshot that it is mapped from.
#![expect(unsafe_code, reason = "writes RAM in place while the guest is stopped")]

use std::collections::BTreeMap;

use ramet_snapshot::batches;

use super::mapped_snapshot::MappedSnapshot;
use crate::blocks::block_of;
use crate::error::Result;
use crate::mapping::Mapping;
use crate::page_set::PageSet;
use crate::ram::Ram;

/// A page stays private for this many rewinds after its last change.
const REWINDS_TO_KEEP: u8 = 8;

#[derive(Debug)]
pub struct Rewinder {
    snapshot: MappedSnapshot,
    /// A second mapping that nothing writes to, made at the first rewind.
    pristine: Option<Mapping>,
    /// The private pages, each with the rewinds that it has left unless it changes.
    kept: BTreeMap<u64, u8>,
}

impl Rewinder {
    pub fn new(snapshot: MappedSnapshot) -> Self {
        Self { snapshot, pristine: None, kept: BTreeMap::new() }
    }

    /// `written` holds at least the pages that have become private since the last call. They are
    /// copied back rather than dropped, so that the guest takes no fault when it writes them again.
    /// Returns those that it has not changed for a while, which were dropped.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn rewind(
        &mut self,
        ram: &Ram,
        written: impl Iterator<Item = u64>,
    ) -> Result<PageSet> {
        let Self { snapshot, pristine, kept } = self;
        let pristine = match pristine {
            Some(pristine) => pristine,
            None => pristine.insert(snapshot.map(ram.layout())?),
        };
        let copied = snapshot.copied_pages();
        // Stacks and locks are written between any two rewinds, and often end as they began.
        for page in written.chain(copied.ranges().flatten()) {
            kept.entry(page).or_insert(REWINDS_TO_KEEP);
        }

        let mut dropped = PageSet::default();
        kept.retain(|&page, rewinds_left| {
            let pages = page..page + 1;
            // SAFETY: the caller keeps all other users of the live mapping stopped.
            let current = unsafe { &mut *ram.mapping.raw_bytes(&pages) };
            let original = pristine.bytes_mut(&pages);
            if current != original {
                current.copy_from_slice(original);
                *rewinds_left = REWINDS_TO_KEEP;
            } else if *rewinds_left == 0 && !copied.contains(page) {
                dropped.insert(pages);
                return false;
            } else {
                *rewinds_left = rewinds_left.saturating_sub(1);
            }
            true
        });
        // A write to a zero block brought in all of it, though only one page may have been listed.
        let blocks: PageSet = dropped.ranges().flatten().map(block_of).collect();
        for block in blocks.ranges().flat_map(batches) {
            if kept.range(block.clone()).next().is_none() && snapshot.is_zero(&block) {
                dropped.insert(block);
            }
        }
        for pages in dropped.ranges() {
            ram.mapping.discard(&pages);
        }
        Ok(dropped)
    }
}
