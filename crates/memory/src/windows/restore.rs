//! Makes RAM from a snapshot's layers.

use std::sync::Arc;

use ramet_snapshot::Source;

use super::tracker::RamTracker;
use crate::error::{Result, unsupported};
use crate::mapping::Mapping;
use crate::ram::Ram;
use crate::restore::{Pager, Restore};
use crate::restore_mode::RestoreMode;

pub struct Restored {
    pub ram: Arc<Ram>,
    pub tracker: RamTracker,
    pub pager: Option<Pager>,
}

impl Restore {
    /// Every page is supplied here or by the system, so there is never a pager. `prefault`
    /// allocates nothing more than copying does: Windows commits all of RAM from the start.
    pub fn run(self) -> Result<Restored> {
        self.check()?;
        let Self { layout, chain, mode, .. } = self;
        // A view starts on a multiple of 64 KiB, in the file and in memory. The base layer does,
        // and the runs of the layers above it need not, so those are copied over it.
        let base = match mode {
            RestoreMode::Mmap => chain.layers().first().filter(|layer| layer.is_in_place()),
            RestoreMode::Copy => None,
            RestoreMode::OnDemand => return Err(unsupported("restore memory on demand")),
        };
        let mut mapping = Mapping::new(&layout, base)?;
        for extent in chain.extents_above(base.is_some().into(), 0..layout.pages()) {
            if extent.source != Source::Absent {
                chain.read(extent.pages.start, mapping.bytes_mut(&extent.pages))?;
            }
        }
        let ram = Arc::new(Ram::new(mapping, layout));
        Ok(Restored { tracker: RamTracker::new(ram.clone())?, ram, pager: None })
    }
}
