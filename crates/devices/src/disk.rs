//! A VM's copy-on-write disk: immutable layers, under an overlay file of its own.
//!
//! The overlay holds each written page at its own offset, and after them a bitmap of which those
//! are. A flush syncs data before the bitmap, so after any crash the disk is what the guest last
//! flushed, plus perhaps some later writes: what a guest expects of a disk with a write cache.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use ramet_memory::PageSet;
use ramet_snapshot::stream::PageWriter;
use ramet_snapshot::{Chain, PAGE, Result, runs_by};

const WORD: u64 = size_of::<u64>() as u64;

#[derive(Debug)]
pub struct Disk {
    base: Chain,
    overlay: File,
    pages: u64,
    /// Whether anyone will read the overlay once the VMM is gone.
    durable: bool,
    written: PageSet,
    /// Written pages that the stored bitmap lacks.
    unrecorded: PageSet,
    /// Pages that may differ from the parent as of the last capture, and those written since.
    captured: PageSet,
    fresh: PageSet,
}

impl Disk {
    pub fn open(base: Chain, overlay: File, pages: u64, durable: bool) -> io::Result<Self> {
        let mut written = PageSet::default();
        let length = overlay.metadata()?.len().saturating_sub(pages * PAGE);
        let mut bitmap = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        overlay.read_exact_at(&mut bitmap, pages * PAGE)?;
        for (index, word) in (0..).zip(bitmap.as_chunks().0) {
            written.insert_word(index, u64::from_le_bytes(*word));
        }
        let (fresh, unrecorded, captured) =
            (written.clone(), PageSet::default(), PageSet::default());
        Ok(Self { base, overlay, pages, durable, written, unrecorded, captured, fresh })
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Fills `buffer`, a whole number of pages that are on the disk.
    pub fn read(&self, first: u64, buffer: &mut [u8]) -> Result<()> {
        let runs = runs_by(first, buffer, |index, _| self.written.contains(first + index as u64));
        let runs: Vec<_> = runs.map(|(page, bytes, own)| (page, bytes.len(), own)).collect();
        let mut rest = buffer;
        for (page, length, own) in runs {
            let part = rest.split_off_mut(..length).expect("the runs divide the buffer");
            if own {
                self.overlay.read_exact_at(part, page * PAGE)?
            } else {
                self.base.read(page, part)?
            }
        }
        Ok(())
    }

    pub fn write(&mut self, first: u64, data: &[u8]) -> io::Result<()> {
        let pages = first..first + data.len() as u64 / PAGE;
        // Even a write that fails may have changed some of them.
        self.fresh.insert(pages.clone());
        self.overlay.write_all_at(data, first * PAGE)?;
        if self.durable && !pages.clone().all(|page| self.written.contains(page)) {
            self.unrecorded.insert(pages.clone());
        }
        self.written.insert(pages);
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if !self.durable {
            return Ok(());
        }
        self.overlay.sync_data()?;
        if self.unrecorded.is_empty() {
            return Ok(());
        }
        let stale: PageSet = self.unrecorded.words().map(|(index, _)| index..index + 1).collect();
        stale.ranges().try_for_each(|words| self.record(words))?;
        self.overlay.sync_data()?;
        self.unrecorded = PageSet::default();
        Ok(())
    }

    /// Writes every page that may differ from the parent. The parent is the last capture if that
    /// was `published`, and otherwise the same as last time.
    pub fn capture(&mut self, published: bool, to: impl Write) -> Result<()> {
        if published {
            self.captured = PageSet::default();
        }
        self.captured.add_all(&std::mem::take(&mut self.fresh));
        let mut stream = PageWriter::new(to);
        for pages in self.captured.ranges() {
            stream.copy(pages, |first, buffer| self.read(first, buffer))?;
        }
        Ok(stream.finish()?)
    }

    /// Drops all that was written.
    pub fn rewind(&mut self) -> io::Result<()> {
        if !self.written.is_empty() {
            self.overlay.set_len(0)?;
        }
        for set in [&mut self.written, &mut self.unrecorded, &mut self.captured, &mut self.fresh] {
            *set = PageSet::default();
        }
        Ok(())
    }

    fn record(&self, words: Range<u64>) -> io::Result<()> {
        let offset = self.pages * PAGE + words.start * WORD;
        let bytes: Vec<_> =
            words.flat_map(|index| self.written.word(index).to_le_bytes()).collect();
        self.overlay.write_all_at(&bytes, offset)
    }
}

#[cfg(test)]
mod tests {
    use ramet_snapshot::PAGE_SIZE;

    use super::*;

    #[test]
    fn flushed_writes_outlive_the_vmm_and_a_rewind_drops_them() {
        let overlay = tempfile::tempfile().unwrap();
        let open =
            || Disk::open(Chain::default(), overlay.try_clone().unwrap(), 200, true).unwrap();
        let firsts = |disk: &Disk| {
            let mut all = vec![9; 200 * PAGE_SIZE];
            disk.read(0, &mut all).unwrap();
            [62, 63, 64, 65, 199].map(|page| all[page * PAGE_SIZE])
        };
        let mut disk = open();
        disk.write(63, &[1; 2 * PAGE_SIZE]).unwrap();
        disk.flush().unwrap();
        disk.write(199, &[2; PAGE_SIZE]).unwrap();
        assert_eq!(firsts(&disk), [0, 1, 1, 0, 2]);
        assert_eq!(firsts(&open()), [0, 1, 1, 0, 0]);
        disk.rewind().unwrap();
        assert_eq!([firsts(&disk), firsts(&open())], [[0; 5]; 2]);
    }
}
