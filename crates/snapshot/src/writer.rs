//! Makes layer files.

use std::fs::File;
use std::io::Read;
use std::ops::Range;

use zerocopy::IntoBytes;

use crate::chain::{Chain, Source};
use crate::error::{Result, damaged};
use crate::file::{FileExt, allow_holes};
use crate::index::{Footer, MAGIC, PageHash, Run, VERSION, ZERO, hash_page};
use crate::pages::{BATCH_PAGES, PAGE, PAGE_SIZE, batches, bytes_in, is_zero, runs_by};
use crate::stream::{PageReader, Pages};

/// Where a layer keeps its pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Each at its own offset in a sparse file, which one mapping can cover.
    InPlace,
    /// One after another, which is quicker to write and read when they are few and scattered.
    Packed,
}

/// Takes pages in ascending order.
#[derive(Debug)]
pub struct LayerWriter {
    file: File,
    placement: Placement,
    pages: u64,
    runs: Vec<Run>,
    hashes: Vec<PageHash>,
    /// Data that is to be written from slot `pending_at`.
    pending: Vec<u8>,
    pending_at: u64,
}

impl LayerWriter {
    /// Starts a layer of a RAM or disk of `pages` pages in an empty file.
    pub fn new(file: File, pages: u64, placement: Placement) -> Self {
        allow_holes(&file);
        Self {
            file,
            placement,
            pages,
            runs: Vec::new(),
            hashes: Vec::new(),
            pending: Vec::new(),
            pending_at: 0,
        }
    }

    /// Adds those pages of a stream that differ from `parent`.
    pub fn add_changes(&mut self, stream: impl Read, parent: &Chain) -> Result<()> {
        let mut stream = PageReader::new(stream, self.pages);
        let mut before = Vec::new();
        while let Some(pages) = stream.next_pages()? {
            match pages {
                Pages::Zero(range) => {
                    for extent in parent.extents(range).filter(|extent| extent.is_stored()) {
                        self.add_run(extent.pages, ZERO.into())?;
                    }
                }
                Pages::Data(first, data) => {
                    before.resize(data.len(), 0);
                    parent.read(first, &mut before)?;
                    let change = |index: usize, page: &[u8]| {
                        (*page != before[index * PAGE_SIZE..][..PAGE_SIZE]).then(|| is_zero(page))
                    };
                    for (page, run, change) in runs_by(first, data, change) {
                        match change {
                            None => {}
                            Some(true) => self.add_run(span(page, run), ZERO.into())?,
                            Some(false) => self.add_data(page, run)?,
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds all that `chain` lists, so that this one layer can stand for it.
    pub fn add_chain(&mut self, chain: &Chain) -> Result<()> {
        let mut buffer = vec![0; bytes_in(BATCH_PAGES)];
        for extent in chain.extents(0..self.pages) {
            match extent.source {
                Source::Absent => {}
                Source::Zero => self.add_run(extent.pages, ZERO.into())?,
                Source::Stored { .. } => {
                    for batch in batches(extent.pages) {
                        let data = &mut buffer[..bytes_in(batch.end - batch.start)];
                        chain.read(batch.start, data)?;
                        self.add_data(batch.start, data)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Writes the page hashes and the index. The caller syncs the file if it must last.
    pub fn finish(mut self) -> Result<File> {
        self.flush()?;
        let slots = match self.placement {
            Placement::InPlace => self.pages,
            Placement::Packed => self.pending_at,
        };
        let mut footer = Footer {
            pages: self.pages.into(),
            slots: slots.into(),
            runs: (self.runs.len() as u64).into(),
            digest: blake3::hash(self.hashes.as_bytes()).into(),
            checksum: 0.into(),
            version: VERSION.into(),
            magic: MAGIC,
        };
        footer.checksum = footer.checksum_with(&self.runs).into();
        let tail = [self.hashes.as_bytes(), self.runs.as_bytes(), footer.as_bytes()].concat();
        self.file.write_all_at(&tail, slots * PAGE)?;
        Ok(self.file)
    }

    fn add_data(&mut self, first: u64, data: &[u8]) -> Result<()> {
        let next = span(self.pending_at, &self.pending).end;
        let slot = if self.placement == Placement::InPlace { first } else { next };
        self.add_run(span(first, data), slot)?;
        let pages = (first..).zip(data.chunks(PAGE_SIZE));
        self.hashes.extend(pages.map(|(number, page)| hash_page(number, page)));
        let full = next.is_multiple_of(BATCH_PAGES) || self.pending.len() >= bytes_in(BATCH_PAGES);
        if slot != next || full {
            self.flush()?;
            self.pending_at = slot;
        }
        self.pending.extend_from_slice(data);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.file.write_all_at(&self.pending, self.pending_at * PAGE)?;
        self.pending_at = span(self.pending_at, &self.pending).end;
        self.pending.clear();
        Ok(())
    }

    fn add_run(&mut self, pages: Range<u64>, slot: u64) -> Result<()> {
        let narrow = |n: u64| u32::try_from(n).map_err(|_| damaged("a page is past 16 TiB"));
        let count = narrow(pages.end - pages.start)?;
        let run = Run {
            page: narrow(pages.start)?.into(),
            count: count.into(),
            slot: narrow(slot)?.into(),
        };
        let continues = |last: &Run| {
            last.pages().end == pages.start
                && last.offset_of(pages.start) == run.offset_of(pages.start)
        };
        match self.runs.last_mut() {
            Some(last) if continues(last) => last.count += count,
            _ => self.runs.push(run),
        }
        Ok(())
    }
}

fn span(first: u64, data: &[u8]) -> Range<u64> {
    first..first + data.len() as u64 / PAGE
}
