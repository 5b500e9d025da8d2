//! A VM's copy-on-write disk: immutable layers, under an overlay file of its own.
//!
//! The overlay holds each written page at its own offset, and after them a bitmap of which those
//! are. A flush syncs data before the bitmap, so after any crash the disk is what the guest last
//! flushed, plus perhaps some later writes: what a guest expects of a disk with a write cache.

mod limits;
mod read_log;

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub use limits::DiskLimits;
use ramet_memory::PageSet;
use ramet_snapshot::stream::{Baseline, PageWriter};
use ramet_snapshot::{Chain, Extent, PAGE, runs_by};
use rustix::fs::FallocateFlags;

use self::limits::Allowance;
use self::read_log::ReadLog;

const WORD: u64 = size_of::<u64>() as u64;

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    /// The host's disk is full, or the VM is at a limit. The same request can be made again.
    #[error("there is no room for the VM's writes")]
    NoRoom,
    /// A layer is damaged, or cannot be read.
    #[error(transparent)]
    Layer(#[from] ramet_snapshot::Error),
    #[error("cannot use the VM's disk file: {0}")]
    Overlay(#[from] io::Error),
}

impl DiskError {
    fn of_write(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::NoRoom,
            _ => Self::Overlay(error),
        }
    }
}

/// Where a page is read from.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Overlay,
    Discarded,
    Layers,
}

/// Whether anyone will read the overlay once the VMM is gone. If not, it is never synced.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum OverlayLifetime {
    EndsWithVmm,
    OutlastsVmm,
}

#[derive(Debug)]
pub struct Disk {
    base: Chain,
    overlay: File,
    pages: u64,
    overlay_lifetime: OverlayLifetime,
    allowance: Allowance,
    /// Pages with data in the overlay, and how many they are.
    written: PageSet,
    written_count: u64,
    /// Discarded pages that the layers have data for. They are holes in the overlay, and hide it.
    discarded: PageSet,
    /// Pages whose bit in the stored bitmap is out of date.
    unrecorded: PageSet,
    /// Pages that may differ from the parent as of the last capture, and those changed since.
    captured: PageSet,
    fresh: PageSet,
    read_log: ReadLog,
}

impl Disk {
    pub fn open(
        base: Chain,
        overlay: File,
        pages: u64,
        overlay_lifetime: OverlayLifetime,
    ) -> io::Result<Self> {
        let mut written = PageSet::default();
        let length = overlay.metadata()?.len().saturating_sub(pages * PAGE);
        let mut bitmap = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        overlay.read_exact_at(&mut bitmap, pages * PAGE)?;
        for (index, word) in (0..).zip(bitmap.as_chunks().0) {
            written.insert_word(index, u64::from_le_bytes(*word));
        }
        Ok(Self {
            base,
            overlay,
            pages,
            overlay_lifetime,
            allowance: Allowance::default(),
            written_count: written.len(),
            fresh: written.clone(),
            written,
            discarded: PageSet::default(),
            unrecorded: PageSet::default(),
            captured: PageSet::default(),
            read_log: ReadLog::default(),
        })
    }

    pub fn set_limits(&mut self, limits: DiskLimits) {
        self.allowance.limits = limits;
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    pub fn overlay(&self) -> &File {
        &self.overlay
    }

    /// Fills `buffer`, a whole number of pages that are on the disk.
    pub fn read(&self, first: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        let runs = runs_by(first, buffer, |index, _| self.place_of(first + index as u64));
        let runs: Vec<_> = runs.map(|(page, bytes, place)| (page, bytes.len(), place)).collect();
        let mut rest = buffer;
        for (page, length, place) in runs {
            let part = rest.split_off_mut(..length).expect("the runs divide the buffer");
            match place {
                Place::Overlay => self.overlay.read_exact_at(part, page * PAGE)?,
                Place::Discarded => part.fill(0),
                Place::Layers => self.base.read(page, part)?,
            }
        }
        Ok(())
    }

    /// Notes those of the pages that the guest read which came from the layers.
    pub fn log_read(&mut self, pages: Range<u64>) {
        for page in pages {
            if self.place_of(page) == Place::Layers {
                self.read_log.add(page);
            }
        }
    }

    /// What has been noted since the last call.
    pub fn take_read_log(&mut self) -> Vec<Range<u64>> {
        self.read_log.take()
    }

    pub fn write(&mut self, first: u64, data: &[u8]) -> Result<(), DiskError> {
        let pages = first..first + data.len() as u64 / PAGE;
        let new = pages.clone().filter(|page| !self.written.contains(*page)).count() as u64;
        let free = || free_bytes(&self.overlay);
        if new > 0 && !self.allowance.admit(self.written_count * PAGE, new * PAGE, free) {
            return Err(DiskError::NoRoom);
        }
        // Even a write that fails may have changed some of them.
        self.fresh.insert(pages.clone());
        self.overlay.write_all_at(data, first * PAGE).map_err(DiskError::of_write)?;
        if new > 0 {
            self.mark_unrecorded(pages.clone());
            self.discarded.remove(pages.clone());
            self.written.insert(pages);
            self.written_count += new;
        }
        Ok(())
    }

    /// Gives the room of `pages` back to the host. They then read as zeros, and snapshots leave
    /// them out. A host file system that cannot punch holes keeps what the guest wrote there.
    pub fn discard(&mut self, pages: Range<u64>) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let length = (pages.end - pages.start) * PAGE;
        if rustix::fs::fallocate(&self.overlay, punch, pages.start * PAGE, length).is_err() {
            return;
        }
        let freed = self.written.remove(pages.clone());
        self.written_count -= freed.len();
        let hidden = self.base.extents(pages).filter(Extent::is_stored);
        let hidden: PageSet = hidden.map(|extent| extent.pages).collect();
        self.discarded.add_all(&hidden);
        for changed in freed.ranges().chain(hidden.ranges()) {
            self.fresh.insert(changed.clone());
            self.mark_unrecorded(changed);
        }
    }

    /// A sync that fails is never [`DiskError::NoRoom`]: the host may have dropped the data, and a
    /// second sync would then report success.
    pub fn flush(&mut self) -> Result<(), DiskError> {
        if self.overlay_lifetime == OverlayLifetime::EndsWithVmm {
            return Ok(());
        }
        self.overlay.sync_data()?;
        if self.unrecorded.is_empty() {
            return Ok(());
        }
        let stale: PageSet = self.unrecorded.words().map(|(index, _)| index..index + 1).collect();
        stale.ranges().try_for_each(|words| self.record(words)).map_err(DiskError::of_write)?;
        self.overlay.sync_data()?;
        self.unrecorded = PageSet::default();
        Ok(())
    }

    /// Writes every page that may differ from `baseline`.
    pub fn capture(&mut self, baseline: Baseline, to: impl Write) -> Result<(), DiskError> {
        if baseline == Baseline::LastCapture {
            self.captured = PageSet::default();
        }
        self.captured.add_all(&std::mem::take(&mut self.fresh));
        let mut stream = PageWriter::new(to);
        for changed in self.captured.ranges() {
            let mut next = changed.start;
            // What changed and has no data was discarded, and need not be read to be known as zero.
            let written = self.written.within(changed.clone());
            for data in written.ranges().chain(std::iter::once(changed.end..changed.end)) {
                self.capture_unwritten(next..data.start, &mut stream)?;
                next = data.end;
                stream.copy(data, |first, buffer| self.read(first, buffer))?;
            }
        }
        Ok(stream.finish()?)
    }

    /// Drops all that was written.
    pub fn rewind(&mut self) -> io::Result<()> {
        if rustix::fs::fstat(&self.overlay)?.st_size > 0 {
            self.overlay.set_len(0)?;
        }
        self.written = PageSet::default();
        self.written_count = 0;
        self.discarded = PageSet::default();
        self.unrecorded = PageSet::default();
        self.captured = PageSet::default();
        self.fresh = PageSet::default();
        self.allowance.reset();
        Ok(())
    }

    /// Adds pages that have no data in the overlay. Most are zero, but those of a write that failed
    /// still show the layers.
    fn capture_unwritten(
        &self,
        pages: Range<u64>,
        stream: &mut PageWriter<impl Write>,
    ) -> Result<(), DiskError> {
        for extent in self.base.extents(pages) {
            let hidden = self.discarded.within(extent.pages.clone()).len() == extent.count();
            if hidden || !extent.is_stored() {
                stream.write_zeros(extent.pages)?;
            } else {
                stream.copy(extent.pages, |first, buffer| self.read(first, buffer))?;
            }
        }
        Ok(())
    }

    fn place_of(&self, page: u64) -> Place {
        if self.written.contains(page) {
            Place::Overlay
        } else if self.discarded.contains(page) {
            Place::Discarded
        } else {
            Place::Layers
        }
    }

    fn mark_unrecorded(&mut self, pages: Range<u64>) {
        if self.overlay_lifetime == OverlayLifetime::OutlastsVmm {
            self.unrecorded.insert(pages);
        }
    }

    /// Stores these words of the bitmap.
    fn record(&self, words: Range<u64>) -> io::Result<()> {
        let offset = self.pages * PAGE + words.start * WORD;
        let word = |index| self.written.word(index) | self.discarded.word(index);
        let bytes: Vec<_> = words.flat_map(|index| word(index).to_le_bytes()).collect();
        self.overlay.write_all_at(&bytes, offset)
    }
}

/// What an unprivileged user can still write to the file system of `file`. One that will not say
/// counts as roomy, and its writes fail when it is not.
pub fn free_bytes(file: &File) -> u64 {
    let Ok(stat) = rustix::fs::fstatvfs(file) else { return u64::MAX };
    stat.f_bavail.saturating_mul(stat.f_frsize)
}

#[cfg(test)]
mod tests;
