//! Maps a snapshot's layers as RAM, private and copy-on-write.

use std::ops::Range;
use std::sync::Arc;

use linux_raw_sys::general::{RAMFS_MAGIC, TMPFS_MAGIC};
use ramet_snapshot::{Chain, Layer, Source};

use crate::blocks::zero_blocks;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::mapping::Mapping;
use crate::page_set::PageSet;
use crate::plan::MappingPlan;

#[derive(Debug)]
pub struct MappedSnapshot {
    chain: Arc<Chain>,
    plan: MappingPlan,
}

impl MappedSnapshot {
    pub fn new(chain: Arc<Chain>) -> Result<Self> {
        let holes_take_room = chain.layers().first().is_some_and(faults_fill_holes);
        let plan = match holes_take_room {
            true => MappingPlan::around_holes(&chain),
            false => MappingPlan::new(&chain, u64::MAX).ok_or(Error::Scattered)?,
        };
        Ok(Self { chain, plan })
    }

    /// The pages that [`Self::map`] copies in. Dropping one would not bring its data back.
    pub fn copied_pages(&self) -> PageSet {
        self.plan.copied.iter().map(|extent| extent.pages.clone()).collect()
    }

    pub fn is_zero(&self, block: &Range<u64>) -> bool {
        !zero_blocks(&self.chain, block.clone()).is_empty()
    }

    pub fn map(&self, layout: &Layout) -> Result<Mapping> {
        let layers = self.chain.layers();
        let mut mapping = Mapping::plain(layout.pages(), layout.attributes)?;
        if self.plan.base {
            mapping.overlay(&(0..layers[0].pages()), Some((layers[0].file(), 0)))?;
        }
        for extent in &self.plan.mapped {
            let file = match extent.source {
                Source::Stored { layer, offset } => Some((layers[layer].file(), offset)),
                Source::Zero | Source::Absent => None,
            };
            mapping.overlay(&extent.pages, file)?;
        }
        mapping.apply_thp_policy(layout);
        for extent in &self.plan.copied {
            self.chain.read(extent.pages.start, mapping.bytes_mut(&extent.pages))?;
        }
        Ok(mapping)
    }
}

/// On a file system that lives in memory, any fault on a hole gives the file a page for good, even
/// through a private mapping.
fn faults_fill_holes(layer: &Layer) -> bool {
    let Ok(file_system) = rustix::fs::fstatfs(layer.file()) else { return false };
    let kind = u32::try_from(file_system.f_type);
    layer.is_in_place() && matches!(kind, Ok(TMPFS_MAGIC | RAMFS_MAGIC))
}
