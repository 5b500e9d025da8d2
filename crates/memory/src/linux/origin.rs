//! The snapshot that RAM is mapped from, and going back to it.
#![expect(unsafe_code, reason = "writes RAM in place while the guest is stopped")]

use std::collections::BTreeMap;
use std::sync::Arc;

use ramet_snapshot::Chain;

use super::{Mapping, restore};
use crate::{PageSet, Plan, Ram, Result};

/// A private page stays warm for this many episodes after its last change.
const WARM_EPISODES: u8 = 8;

#[derive(Debug)]
pub struct Origin {
    chain: Arc<Chain>,
    plan: Plan,
    /// A second mapping that nothing writes to, made at the first rewind.
    pristine: Option<Mapping>,
    /// The private pages, each with the episodes that it has left unless it changes.
    warm: BTreeMap<u64, u8>,
}

impl Origin {
    pub fn new(chain: Arc<Chain>, plan: Plan) -> Self {
        Self { chain, plan, pristine: None, warm: BTreeMap::new() }
    }

    /// `written` holds at least the pages that have become private since the last call. They are
    /// copied back rather than dropped, so the next episode takes no fault on them. Returns those
    /// that had gone cold, and were dropped.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn rewind(
        &mut self,
        ram: &Ram,
        written: impl Iterator<Item = u64>,
    ) -> Result<PageSet> {
        let Self { chain, plan, pristine, warm } = self;
        let pristine = match pristine {
            Some(pristine) => pristine,
            None => pristine.insert(restore::map(ram.layout(), chain, plan)?),
        };
        // No mapping holds these, so dropping one would show the layer below it.
        let copied: PageSet = plan.copied.iter().map(|extent| extent.pages.clone()).collect();
        // Stacks and locks are written in each episode, and often end as they began.
        for page in written.chain(copied.ranges().flatten()) {
            warm.entry(page).or_insert(WARM_EPISODES);
        }

        let mut cold = PageSet::default();
        warm.retain(|&page, left| {
            let pages = page..page + 1;
            // SAFETY: the caller keeps all other users of the live mapping stopped.
            let (now, then) =
                (unsafe { &mut *ram.mapping.raw_bytes(&pages) }, pristine.bytes_mut(&pages));
            if now != then {
                now.copy_from_slice(then);
                *left = WARM_EPISODES;
            } else if *left == 0 && !copied.contains(page) {
                cold.insert(pages);
                return false;
            } else {
                *left = left.saturating_sub(1);
            }
            true
        });
        cold.ranges().for_each(|pages| ram.mapping.discard(&pages));
        Ok(cold)
    }
}
