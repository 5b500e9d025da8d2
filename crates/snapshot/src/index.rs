//! The end of a layer file: the index that says which pages the layer holds, and the footer.
//!
//! The index is explicit. A page that it lists as zero hides the layers below; one that it does not
//! list shows them.

use std::fs::File;
use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::error::{Error, Result, damaged};
use crate::file::FileExt;
use crate::pages::PAGE;

pub const MAGIC: [u8; 8] = *b"RAMETLAY";
/// Version 1 has one hash for all of its pages. Version 2 has one for each page.
pub const VERSION: u32 = 2;
/// The slot of a run of zero pages, which has no data.
pub const ZERO: u32 = u32::MAX;
/// Bounds the memory that an index takes at 256 MiB.
const MAX_RUNS: u64 = 1 << 24;

/// The hash of one stored page, as the file keeps it.
pub type PageHash = U64;
pub const PAGE_HASH_BYTES: u64 = size_of::<PageHash>() as u64;

/// The page's number is mixed in, so that sound data in the wrong place is caught too.
pub fn hash_page(page: u64, data: &[u8]) -> PageHash {
    (twox_hash::XxHash3_64::oneshot(data) ^ page).into()
}

/// `count` pages from `page`, stored from page `slot` of the file.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Run {
    pub page: U32,
    pub count: U32,
    pub slot: U32,
}

impl Run {
    pub fn pages(&self) -> Range<u64> {
        let start = u64::from(self.page.get());
        start..start + u64::from(self.count.get())
    }

    pub fn is_stored(&self) -> bool {
        self.slot != ZERO
    }

    /// Where in the file `page` is, unless the run is zero.
    pub fn offset_of(&self, page: u64) -> Option<u64> {
        let slot = u64::from(self.slot.get()) + page - self.pages().start;
        self.is_stored().then_some(slot * PAGE)
    }
}

#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Footer {
    /// The size of the RAM or disk that this is a layer of.
    pub pages: U64,
    /// The size of the data area.
    pub slots: U64,
    pub runs: U64,
    /// BLAKE3 of the page hashes or, in version 1, of the stored pages themselves.
    pub digest: [u8; 32],
    /// CRC-32 of the index, and of the fields above.
    pub checksum: U32,
    pub version: U32,
    pub magic: [u8; 8],
}

impl Footer {
    pub fn checksum_with(&self, runs: &[Run]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(runs.as_bytes());
        hasher.update(&self.as_bytes()[..std::mem::offset_of!(Self, checksum)]);
        hasher.finalize()
    }

    pub fn has_page_hashes(&self) -> bool {
        self.version.get() >= 2
    }
}

/// An index that has been checked: its runs ascend, and lie inside the file.
#[derive(Debug)]
pub struct Index {
    pub footer: Footer,
    pub runs: Vec<Run>,
    /// For each run, how many stored pages come before it. That locates its page hashes.
    pub stored_before: Vec<u32>,
    pub stored_pages: u64,
}

impl Index {
    pub fn read(file: &File) -> Result<Self> {
        let wrong_size = || damaged("its size does not match its footer");
        let (footer, footer_at) = read_footer(file)?;
        let pages = footer.pages.get();
        let slots = footer.slots.get();
        let count = footer.runs.get();
        if pages >= u64::from(ZERO) || slots > pages || count > MAX_RUNS {
            return Err(wrong_size());
        }
        let index_at = footer_at.checked_sub(count * size_of::<Run>() as u64);
        let index_at = index_at.ok_or_else(wrong_size)?;
        let mut runs = vec![Run::new_zeroed(); usize::try_from(count).expect("checked above")];
        file.read_exact_at(runs.as_mut_bytes(), index_at)?;
        if footer.checksum != footer.checksum_with(&runs) {
            return Err(damaged("its index does not match its checksum"));
        }

        let mut stored_before = Vec::with_capacity(runs.len());
        let mut stored = 0;
        let mut end = 0;
        for run in &runs {
            let range = run.pages();
            let in_file = run.offset_of(range.end).is_none_or(|offset| offset <= slots * PAGE);
            if range.is_empty() || range.start < end || range.end > pages || !in_file {
                return Err(damaged("its index is out of order or out of range"));
            }
            end = range.end;
            stored_before.push(stored);
            if run.is_stored() {
                stored += run.count.get();
            }
        }
        let stored_pages = u64::from(stored);
        let hash_bytes = if footer.has_page_hashes() { stored_pages * PAGE_HASH_BYTES } else { 0 };
        if slots * PAGE + hash_bytes != index_at {
            return Err(wrong_size());
        }
        Ok(Self { footer, runs, stored_before, stored_pages })
    }

    /// The position of the run that holds `page`, or else of the next one.
    pub fn position_from(&self, page: u64) -> usize {
        self.runs.partition_point(|run| run.pages().end <= page)
    }
}

/// Returns the footer, and its offset in the file.
fn read_footer(file: &File) -> Result<(Footer, u64)> {
    let cut_short = || damaged("it was cut short, or is not a Ramet layer");
    let footer_at = file.metadata()?.len().checked_sub(size_of::<Footer>() as u64);
    let footer_at = footer_at.ok_or_else(cut_short)?;
    let mut footer = Footer::new_zeroed();
    file.read_exact_at(footer.as_mut_bytes(), footer_at)?;
    if footer.magic != MAGIC {
        return Err(cut_short());
    }
    let found = footer.version.get();
    if !(1..=VERSION).contains(&found) {
        return Err(Error::Version { what: "the layer", found, known: VERSION });
    }
    Ok((footer, footer_at))
}
