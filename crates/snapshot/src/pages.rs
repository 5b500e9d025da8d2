//! The page, which is the unit of RAM and disks alike, and ways to group pages.

pub const PAGE_SIZE: usize = 4096;
/// [`PAGE_SIZE`], for arithmetic on sizes and offsets.
pub const PAGE: u64 = PAGE_SIZE as u64;
/// Pages move this many at a time: one huge page, so that the page cache can hold them as one.
pub const BATCH_PAGES: u64 = 512;

pub fn is_zero(page: &[u8]) -> bool {
    static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    page == ZEROS
}

/// The size of `pages` pages that are, or are about to be, in memory.
pub fn bytes_in(pages: u64) -> usize {
    usize::try_from(pages * PAGE).expect("Ramet runs on 64-bit hosts only")
}

/// Cuts `pages` at every multiple of [`BATCH_PAGES`].
pub fn batches(pages: std::ops::Range<u64>) -> impl Iterator<Item = std::ops::Range<u64>> {
    let mut next = pages.start;
    std::iter::from_fn(move || {
        let batch = next..(next + 1).next_multiple_of(BATCH_PAGES).min(pages.end);
        next = batch.end;
        (!batch.is_empty()).then_some(batch)
    })
}

/// Groups the pages of `data`, the first of which is `first`, into runs that `classify` treats alike.
pub fn runs_by<K: PartialEq>(
    first: u64,
    data: &[u8],
    mut classify: impl FnMut(usize, &[u8]) -> K,
) -> impl Iterator<Item = (u64, &[u8], K)> {
    let pages = data.chunks(PAGE_SIZE).enumerate();
    let mut kinds = pages.map(move |(index, page)| (index, classify(index, page))).peekable();
    std::iter::from_fn(move || {
        let (start, kind) = kinds.next()?;
        let more = std::iter::from_fn(|| kinds.next_if(|(_, next)| *next == kind)).count();
        Some((first + start as u64, &data[start * PAGE_SIZE..][..(1 + more) * PAGE_SIZE], kind))
    })
}
