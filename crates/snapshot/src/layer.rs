//! One layer file: page data, a hash of each stored page, an index and a footer.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use zerocopy::IntoBytes;

use crate::error::{Error, Result, damaged};
use crate::file::FileExt;
use crate::index::{Index, PAGE_HASH_BYTES, PageHash, Run, hash_page};
use crate::pages::{BATCH_PAGES, PAGE, PAGE_SIZE, batches, bytes_in, is_zero};

/// A read of fewer pages than this also fetches the hashes of the pages that are stored next.
const HASHES_AHEAD: u64 = 512;

/// An open layer whose index has been checked.
#[derive(Debug)]
pub struct Layer {
    file: File,
    name: String,
    index: Index,
    /// Scattered pages are mostly read in ascending order. Without this, each would take a second
    /// system call for its hash.
    hashes_ahead: Mutex<Hashes>,
}

/// The hashes of consecutive stored pages, from the one that is `first` among all that are stored.
#[derive(Debug, Default)]
struct Hashes {
    first: u64,
    hashes: Vec<PageHash>,
}

impl Hashes {
    fn get(&self, first: u64, count: usize) -> Option<&[PageHash]> {
        let start = usize::try_from(first.checked_sub(self.first)?).ok()?;
        self.hashes.get(start..)?.get(..count)
    }
}

impl Layer {
    /// `name` is what errors call the file.
    pub fn open(file: File, name: String) -> Result<Self> {
        match Index::read(&file) {
            Ok(index) => Ok(Self { file, name, index, hashes_ahead: Mutex::default() }),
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
        self.index.footer.pages.get()
    }

    /// The size in pages of the file's data area.
    pub fn slots(&self) -> u64 {
        self.index.footer.slots.get()
    }

    /// Whether it lists no page at all.
    pub fn is_empty(&self) -> bool {
        self.index.runs.is_empty()
    }

    /// How many pages have data in the file.
    pub fn stored_pages(&self) -> u64 {
        self.index.stored_pages
    }

    /// Whether the start of the file, mapped as it is, equals the layer over zeros.
    pub fn is_in_place(&self) -> bool {
        self.slots() == self.pages() && self.stored_runs().all(|run| run.slot == run.page)
    }

    /// Whether reads check the pages that they return. A version 1 layer has one hash for all of
    /// its pages, so its user must [`verify`](Self::verify) it first.
    pub fn checks_reads(&self) -> bool {
        self.index.footer.has_page_hashes()
    }

    /// Checks every byte that a reader or a mapping of the file can see.
    pub fn verify(&self) -> Result<()> {
        *self.hashes_ahead() = Hashes::default();
        let mut digest = blake3::Hasher::new();
        let mut buffer = vec![0; bytes_in(BATCH_PAGES)];
        for batch in self.stored_runs().flat_map(|run| batches(run.pages())) {
            let data = &mut buffer[..bytes_in(batch.end - batch.start)];
            match self.read_and_check(batch.start, data)? {
                Some(hashes) => digest.update(hashes.as_bytes()),
                None => digest.update(data),
            };
        }
        if digest.finalize() != self.index.footer.digest {
            return Err(self.mismatch());
        }
        if self.is_in_place() {
            self.verify_gaps(&mut buffer)?;
        }
        Ok(())
    }

    /// Fills `buffer` with pages from `first` on, which all lie in one stored run.
    pub(crate) fn read(&self, first: u64, buffer: &mut [u8]) -> Result<()> {
        // A batch is still in the CPU's cache when it is hashed.
        let firsts = (first..).step_by(bytes_in(BATCH_PAGES) / PAGE_SIZE);
        for (first, batch) in firsts.zip(buffer.chunks_mut(bytes_in(BATCH_PAGES))) {
            self.read_and_check(first, batch)?;
        }
        Ok(())
    }

    /// The run that holds `page`, or else the next one.
    pub(crate) fn run_from(&self, page: u64) -> Option<&Run> {
        self.index.runs.get(self.index.position_from(page))
    }

    /// Returns the hashes that the pages matched, if the layer has them.
    fn read_and_check(&self, first: u64, buffer: &mut [u8]) -> Result<Option<Vec<PageHash>>> {
        let position = self.index.position_from(first);
        let run = &self.index.runs[position];
        self.read_bytes(run.offset_of(first).expect("the run is stored"), buffer)?;
        if !self.checks_reads() {
            return Ok(None);
        }
        let ordinal = u64::from(self.index.stored_before[position]) + (first - run.pages().start);
        let hashes = self.hashes(ordinal, buffer.len() / PAGE_SIZE)?;
        let found = (first..).zip(buffer.chunks(PAGE_SIZE)).map(|(at, page)| hash_page(at, page));
        if !found.eq(hashes.iter().copied()) {
            return Err(self.mismatch());
        }
        Ok(Some(hashes))
    }

    /// Those of `count` stored pages, from the one that is `first` among all that are stored.
    fn hashes(&self, first: u64, count: usize) -> Result<Vec<PageHash>> {
        if count as u64 >= HASHES_AHEAD {
            return self.read_hashes(first, count as u64);
        }
        let mut ahead = self.hashes_ahead();
        if ahead.get(first, count).is_none() {
            let hashes = self.read_hashes(first, HASHES_AHEAD.min(self.stored_pages() - first))?;
            *ahead = Hashes { first, hashes };
        }
        Ok(ahead.get(first, count).expect("the pages are stored").to_vec())
    }

    fn read_hashes(&self, first: u64, count: u64) -> Result<Vec<PageHash>> {
        let mut hashes = vec![PageHash::ZERO; usize::try_from(count).expect("it is one batch")];
        self.read_bytes(self.slots() * PAGE + first * PAGE_HASH_BYTES, hashes.as_mut_bytes())?;
        Ok(hashes)
    }

    fn hashes_ahead(&self) -> MutexGuard<'_, Hashes> {
        self.hashes_ahead.lock().expect("no holder panics")
    }

    /// A mapping shows the gaps between the stored runs too, so they must hold only zeros.
    fn verify_gaps(&self, buffer: &mut [u8]) -> Result<()> {
        let end = self.slots()..self.slots();
        let mut next = 0;
        for stored in self.stored_runs().map(Run::pages).chain([end]) {
            let mut gap = next..stored.start;
            while let Some(batch) = self.first_allocated(gap.clone()) {
                let data = &mut buffer[..bytes_in(batch.end - batch.start)];
                self.read_bytes(batch.start * PAGE, data)?;
                if !data.chunks(PAGE_SIZE).all(is_zero) {
                    return Err(self.mismatch());
                }
                gap.start = batch.end;
            }
            next = stored.end;
        }
        Ok(())
    }

    /// The first batch of `slots` that is not known to be a hole in the file.
    fn first_allocated(&self, mut slots: Range<u64>) -> Option<Range<u64>> {
        #[cfg(target_os = "linux")]
        if let Ok(offset) =
            rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(slots.start * PAGE))
        {
            slots.start = offset / PAGE;
        }
        slots.end = slots.end.max(slots.start);
        batches(slots).next()
    }

    fn read_bytes(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset).map_err(|error| {
            let error = match error.kind() {
                io::ErrorKind::UnexpectedEof => damaged("it was cut short"),
                _ => error.into(),
            };
            error.in_file(&self.name)
        })
    }

    fn mismatch(&self) -> Error {
        damaged("its pages do not match their checksum").in_file(&self.name)
    }

    fn stored_runs(&self) -> impl Iterator<Item = &Run> {
        self.index.runs.iter().filter(|run| run.is_stored())
    }
}
