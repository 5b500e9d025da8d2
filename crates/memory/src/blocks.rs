//! Blocks of RAM that a snapshot has no data for. A block is the 2 MiB that one huge page covers.
//!
//! A guest takes its fresh memory from these. As holes in a mapped file, each 4 KiB of them would
//! cost a fault and a copy. As anonymous memory, a whole block costs one fault.

use std::ops::Range;

use ramet_snapshot::{BATCH_PAGES, Chain, Extent};

/// The pages of a block.
const BLOCK: u64 = BATCH_PAGES;

/// The runs of whole blocks among `pages` that are zero in `chain`, in order. It looks at each block
/// at most once, however scattered its data is.
pub fn zero_blocks(chain: &Chain, pages: Range<u64>) -> Vec<Range<u64>> {
    let mut runs = Vec::new();
    let mut start = pages.start.next_multiple_of(BLOCK);
    while start < pages.end {
        let next_data = chain.extents(start..pages.end).find(Extent::is_stored);
        let data = next_data.map_or(pages.end..pages.end, |extent| extent.pages);
        let run = start..data.start / BLOCK * BLOCK;
        if !run.is_empty() {
            runs.push(run);
        }
        start = data.end.next_multiple_of(BLOCK);
    }
    runs
}

/// The block that holds `page`.
#[cfg(target_os = "linux")]
pub fn block_of(page: u64) -> Range<u64> {
    let start = page / BLOCK * BLOCK;
    start..start + BLOCK
}
