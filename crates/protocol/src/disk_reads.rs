//! Lists of disk pages: those that clones of a template have read, and those to preload for them.
//!
//! A list is a series of runs, each a first page and an end as two 64-bit little-endian numbers.
//! So lists can be appended to each other. A list is only ever advice, and nothing in it is trusted.

use std::ops::Range;

/// Reading less than this is not worth preloading: 2 MiB.
pub const MIN_PAGES: u64 = 512;
/// Clones stop adding to a list that is this long.
pub const MAX_BYTES: u64 = 1 << 20;

pub fn encode(runs: impl IntoIterator<Item = Range<u64>>) -> Vec<u8> {
    runs.into_iter().flat_map(|run| [run.start, run.end]).flat_map(u64::to_le_bytes).collect()
}

pub fn decode(bytes: &[u8]) -> impl Iterator<Item = Range<u64>> {
    let (runs, _) = bytes.as_chunks().0.as_chunks();
    runs.iter().map(|[start, end]| u64::from_le_bytes(*start)..u64::from_le_bytes(*end))
}
