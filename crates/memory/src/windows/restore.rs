//! Makes RAM from a snapshot's layers.

use std::ops::Range;
use std::sync::Arc;

use ramet_snapshot::{Chain, PAGE, Source};

use super::tracker::RamTracker;
use crate::error::{Error, Result, unsupported};
use crate::layout::Layout;
use crate::mapping::{Backing, Mapping};
use crate::plan::MappingPlan;
use crate::ram::Ram;
use crate::restore::{Pager, Restore};
use crate::restore_mode::RestoreMode;

pub struct Restored {
    pub ram: Arc<Ram>,
    pub tracker: RamTracker,
    pub pager: Option<Pager>,
}

impl Restore {
    /// Every page is supplied here or by the system, so there is never a pager.
    pub fn run(self) -> Result<Restored> {
        self.check()?;
        let Self { layout, chain, mode, prefault, .. } = self;
        let mapping = match mode {
            RestoreMode::Mmap => map(&layout, &chain)?,
            RestoreMode::Copy => copy(&layout, &chain, prefault)?,
            RestoreMode::OnDemand => return Err(unsupported("restore memory on demand")),
        };
        let ram = Arc::new(Ram::new(mapping, layout));
        Ok(Restored { tracker: RamTracker::new(ram.clone())?, ram, pager: None })
    }
}

fn map(layout: &Layout, chain: &Chain) -> Result<Mapping> {
    let plan = MappingPlan::new(chain, u64::MAX).ok_or(Error::Scattered)?;
    let mut mapping = Mapping::new(layout, side_by_side(chain, &plan, layout.pages()))?;
    for extent in &plan.copied {
        chain.read(extent.pages.start, mapping.bytes_mut(&extent.pages))?;
    }
    Ok(mapping)
}

/// Windows cannot map one view over another. So the base layer gets only the gaps between the runs
/// that the plan maps over it.
fn side_by_side<'a>(chain: &'a Chain, plan: &MappingPlan, pages: u64) -> Vec<Backing<'a>> {
    let layers = chain.layers();
    let base = layers.first().filter(|_| plan.base);
    let fill = |gap: Range<u64>| {
        let base_end = base.map_or(0, |base| base.pages()).clamp(gap.start, gap.end);
        let file = base.map(|base| (base.file(), gap.start * PAGE));
        [(gap.start..base_end, file), (base_end..gap.end, None)]
    };
    let mut upper: Vec<_> = plan.mapped.iter().collect();
    upper.sort_by_key(|extent| extent.pages.start);

    let mut backings = Vec::new();
    let mut next = 0;
    for extent in upper {
        backings.extend(fill(next..extent.pages.start));
        let file = match extent.source {
            Source::Stored { layer, offset } => Some((layers[layer].file(), offset)),
            Source::Zero | Source::Absent => None,
        };
        backings.push((extent.pages.clone(), file));
        next = extent.pages.end;
    }
    backings.extend(fill(next..pages));
    backings.retain(|(pages, _)| !pages.is_empty());
    backings
}

/// Reading a page that is not stored writes zeros, which makes Windows allocate it.
fn copy(layout: &Layout, chain: &Chain, prefault: bool) -> Result<Mapping> {
    let mut mapping = Mapping::blank(layout)?;
    for extent in chain.extents(0..layout.pages()) {
        if prefault || extent.is_stored() {
            chain.read(extent.pages.start, mapping.bytes_mut(&extent.pages))?;
        }
    }
    Ok(mapping)
}
