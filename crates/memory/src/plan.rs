//! How to turn a chain of layers into a few mappings.
//!
//! Each mapping costs microseconds and the kernel limits their number, so only the largest runs of
//! the upper layers are mapped over the base. The rest are copied. The largest runs of zero
//! [blocks](crate::blocks) become anonymous memory.

use std::cmp::Reverse;
use std::ops::Range;

use ramet_snapshot::{Chain, Extent, Layer, Source};

use crate::blocks::zero_blocks;
use crate::runs::difference;

const MAX_MAPPINGS: usize = 64;
/// Each mapping over the base can split it, and so adds two.
const MAX_OVERLAYS: usize = (MAX_MAPPINGS - 1) / 2;
/// How many of those can go to runs of zero blocks. Windows has no huge pages to give them.
const MAX_ZERO_RUNS: usize = if cfg!(windows) { 0 } else { 12 };
/// Each mapped run can split the memory around it, and a rewind maps everything a second time. This
/// many stay within half of the kernel's default `vm.max_map_count`.
const MAX_MAPPINGS_AROUND_HOLES: usize = 8000;
/// A shorter run is cheaper to copy than to map.
const SHORTEST_MAPPING: u64 = 4;
/// The pages that a restore copies before it wants the chain flattened: 2 MiB.
pub const COPY_BUDGET: u64 = 512;

#[derive(Debug, Default)]
pub struct MappingPlan {
    /// Whether the oldest layer is mapped whole, under the rest.
    pub base: bool,
    pub mapped: Vec<Extent>,
    pub copied: Vec<Extent>,
}

impl MappingPlan {
    /// A plan that copies at most `budget` pages, if there is one.
    pub fn new(chain: &Chain, budget: u64) -> Option<Self> {
        let base = chain.layers().first().is_some_and(Layer::is_in_place);
        let base_pages = if base { chain.layers()[0].pages() } else { 0 };
        let mut zeros = zero_blocks(chain, 0..base_pages);
        zeros.sort_by_key(|run| Reverse(run.end - run.start));
        zeros.truncate(MAX_ZERO_RUNS);
        zeros.sort_by_key(|run| run.start);

        let all = [all_pages(chain)];
        let rest = difference(&all, &zeros).into_iter();
        let upper = rest.flat_map(|pages| chain.extents_above(base.into(), pages));
        let most = usize::try_from(budget).unwrap_or(usize::MAX).saturating_add(MAX_MAPPINGS);
        let listed = upper.filter(|extent| extent.source != Source::Absent);
        let mut mapped: Vec<_> = listed.take(most).collect();

        mapped.sort_by_key(|extent| Reverse(extent.count()));
        let long = mapped.partition_point(|extent| extent.count() >= SHORTEST_MAPPING);
        let copied = mapped.split_off(long.min(MAX_OVERLAYS - zeros.len()));
        mapped.extend(zeros.into_iter().map(|pages| Extent { pages, source: Source::Zero }));
        let within_budget = copied.iter().map(Extent::count).sum::<u64>() <= budget;
        within_budget.then_some(Self { base, mapped, copied })
    }

    /// A plan that maps only pages that have data, and leaves the holes of the base layer out.
    pub fn around_holes(chain: &Chain) -> Self {
        let mut mapped: Vec<_> =
            chain.extents(all_pages(chain)).filter(Extent::is_stored).collect();
        let mut copied = Vec::new();
        if mapped.len() > MAX_MAPPINGS_AROUND_HOLES {
            mapped.sort_by_key(|extent| Reverse(extent.count()));
            copied = mapped.split_off(MAX_MAPPINGS_AROUND_HOLES);
        }
        Self { base: false, mapped, copied }
    }
}

fn all_pages(chain: &Chain) -> Range<u64> {
    0..chain.layers().iter().map(Layer::pages).max().unwrap_or(0)
}
