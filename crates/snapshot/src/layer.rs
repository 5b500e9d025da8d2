//! One layer file: page data, then an index that says which pages the layer holds, then a footer.
//!
//! The index is explicit. A page that it lists as zero hides the layers below; one that it does not
//! list shows them.

use std::fs::File;
use std::ops::Range;

use positioned_io::ReadAt;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::{BATCH_PAGES, Error, PAGE, Result, batches, bytes_in, damaged};

pub(crate) const MAGIC: [u8; 8] = *b"RAMETLAY";
pub(crate) const VERSION: u32 = 1;
/// The slot of a run of zero pages, which has no data.
pub(crate) const ZERO: u32 = u32::MAX;
/// Bounds the memory that an index takes at 192 MiB.
const MAX_RUNS: u64 = 1 << 24;

/// `count` pages from `page`, stored from page `slot` of the file.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Run {
    pub page: U32,
    pub count: U32,
    pub slot: U32,
}

impl Run {
    pub fn pages(&self) -> Range<u64> {
        let start = u64::from(self.page.get());
        start..start + u64::from(self.count.get())
    }

    /// Where in the file `page` is, unless the run is zero.
    pub fn offset_of(&self, page: u64) -> Option<u64> {
        let slot = u64::from(self.slot.get()) + page - self.pages().start;
        (self.slot != ZERO).then_some(slot * PAGE)
    }
}

#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Footer {
    /// The size of the RAM or disk that this is a layer of.
    pub pages: U64,
    /// The size of the data area.
    pub slots: U64,
    pub runs: U64,
    /// BLAKE3 of the stored pages, in index order.
    pub digest: [u8; 32],
    /// CRC-32 of the index, and of the fields above.
    pub checksum: U32,
    pub version: U32,
    pub magic: [u8; 8],
}

impl Footer {
    pub fn checksum_with(&self, index: &[Run]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(index.as_bytes());
        hasher.update(&self.as_bytes()[..std::mem::offset_of!(Self, checksum)]);
        hasher.finalize()
    }
}

/// An open layer whose index has been checked.
#[derive(Debug)]
pub struct Layer {
    file: File,
    name: String,
    footer: Footer,
    runs: Vec<Run>,
}

impl Layer {
    /// `name` is what errors call the file.
    pub fn open(file: File, name: String) -> Result<Self> {
        match read_index(&file) {
            Ok((footer, runs)) => Ok(Self { file, name, footer, runs }),
            Err(error) => Err(error.in_file(name)),
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of the RAM or disk that this is a layer of.
    pub fn pages(&self) -> u64 {
        self.footer.pages.get()
    }

    /// The size in pages of the file's data area.
    pub fn slots(&self) -> u64 {
        self.footer.slots.get()
    }

    /// Whether it lists no page at all.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// How many pages have data in the file.
    pub fn stored_pages(&self) -> u64 {
        self.stored().map(|run| u64::from(run.count.get())).sum()
    }

    /// Whether the start of the file, mapped as it is, equals the layer over zeros.
    pub fn is_in_place(&self) -> bool {
        self.slots() == self.pages() && self.stored().all(|run| run.slot == run.page)
    }

    /// Reads every stored page, and compares the digest.
    pub fn verify(&self) -> Result<()> {
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; bytes_in(BATCH_PAGES)];
        for run in self.stored() {
            for batch in batches(run.pages()) {
                let data = &mut buffer[..bytes_in(batch.end - batch.start)];
                self.read_at(run.offset_of(batch.start).expect("the run is stored"), data)?;
                hasher.update(data);
            }
        }
        if hasher.finalize() != self.footer.digest {
            return Err(damaged("its pages do not match their checksum").in_file(&self.name));
        }
        Ok(())
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(offset, buffer).map_err(|error| {
            match error.kind() {
                std::io::ErrorKind::UnexpectedEof => damaged("it was cut short"),
                _ => error.into(),
            }
            .in_file(&self.name)
        })
    }

    /// The run that holds `page`, or else the next one.
    pub(crate) fn run_from(&self, page: u64) -> Option<&Run> {
        self.runs.get(self.runs.partition_point(|run| run.pages().end <= page))
    }

    fn stored(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| run.slot != ZERO)
    }
}

fn read_index(file: &File) -> Result<(Footer, Vec<Run>)> {
    let cut_short = || damaged("it was cut short, or is not a Ramet layer");
    let footer_at = file.metadata()?.len().checked_sub(size_of::<Footer>() as u64);
    let footer_at = footer_at.ok_or_else(cut_short)?;
    let mut footer = Footer::new_zeroed();
    file.read_exact_at(footer_at, footer.as_mut_bytes())?;
    if footer.magic != MAGIC {
        return Err(cut_short());
    }
    if footer.version != VERSION {
        let found = footer.version.get();
        return Err(Error::Version { what: "the layer", found, known: VERSION });
    }

    let (pages, slots, count) = (footer.pages.get(), footer.slots.get(), footer.runs.get());
    let plausible = pages < u64::from(ZERO) && slots <= pages && count <= MAX_RUNS;
    if !plausible || slots * PAGE + count * size_of::<Run>() as u64 != footer_at {
        return Err(damaged("its size does not match its footer"));
    }
    let mut runs = vec![Run::new_zeroed(); usize::try_from(count).expect("checked above")];
    file.read_exact_at(slots * PAGE, runs.as_mut_bytes())?;
    if footer.checksum != footer.checksum_with(&runs) {
        return Err(damaged("its index does not match its checksum"));
    }

    let mut end = 0;
    for run in &runs {
        let range = run.pages();
        let in_file = run.offset_of(range.end).is_none_or(|offset| offset <= slots * PAGE);
        if range.is_empty() || range.start < end || range.end > pages || !in_file {
            return Err(damaged("its index is out of order or out of range"));
        }
        end = range.end;
    }
    Ok((footer, runs))
}
