//! Asks the kernel which pages of a mapping are the process's own (`linux/fs.h`, `PAGEMAP_SCAN`).
#![expect(unsafe_code, reason = "a raw ioctl")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use ramet_snapshot::{PAGE, batches};

use super::Mapping;
use crate::PageSet;

const SCAN: libc::Ioctl = 0xc060_6610;
const PROTECT_MATCHING: u64 = 1;
const WRITTEN: u64 = 1 << 1;
const FILE: u64 = 1 << 2;
const PRESENT: u64 = 1 << 3;
const SWAPPED: u64 = 1 << 4;
const ZERO_PAGE: u64 = 1 << 5;

#[derive(Default)]
#[repr(C)]
struct ScanArguments {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    regions: u64,
    capacity: u64,
    max_pages: u64,
    inverted: u64,
    all_of: u64,
    any_of: u64,
    reported: u64,
}

#[derive(Debug)]
pub struct Pagemap(File);

impl Pagemap {
    pub fn open() -> io::Result<Self> {
        File::open("/proc/self/pagemap").map(Self)
    }

    /// The anonymous pages, in memory or swapped out.
    pub fn private(&self, mapping: &Mapping) -> io::Result<PageSet> {
        self.find(mapping, FILE | ZERO_PAGE)
    }

    /// The pages that are mapped at all.
    pub fn present(&self, mapping: &Mapping) -> io::Result<PageSet> {
        self.find(mapping, 0)
    }

    /// The anonymous pages written since the last call, in a mapping whose writes are tracked.
    pub fn take_written(&self, mapping: &Mapping) -> io::Result<PageSet> {
        let written =
            ScanArguments { flags: PROTECT_MATCHING, all_of: WRITTEN, ..Default::default() };
        self.scan(mapping, FILE | ZERO_PAGE, written)
    }

    fn find(&self, mapping: &Mapping, but: u64) -> io::Result<PageSet> {
        match self.scan(mapping, but, ScanArguments::default()) {
            // Before Linux 6.7.
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => self.read(mapping, but),
            result => result,
        }
    }

    fn scan(&self, mapping: &Mapping, but: u64, filter: ScanArguments) -> io::Result<PageSet> {
        let mut regions = [[0u64; 3]; 512];
        let start = mapping.address(&mapping.pages()).addr() as u64;
        let mut arguments = ScanArguments {
            size: size_of::<ScanArguments>() as u64,
            start,
            end: start + mapping.pages().end * PAGE,
            capacity: regions.len() as u64,
            inverted: but,
            all_of: filter.all_of | but,
            any_of: PRESENT | SWAPPED,
            ..filter
        };
        let mut found = PageSet::default();
        while arguments.start < arguments.end {
            arguments.regions = regions.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: the kernel writes to `arguments`, and to at most `capacity` regions.
            let count = unsafe { libc::ioctl(self.0.as_raw_fd(), SCAN, &raw mut arguments) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            for [start, end, _] in &regions[..count] {
                found.insert(mapping.page_at(*start)..mapping.page_at(*end));
            }
            arguments.start = arguments.walk_end;
        }
        Ok(found)
    }

    fn read(&self, mapping: &Mapping, but: u64) -> io::Result<PageSet> {
        let (present, swapped, file) = (1 << 63, 1 << 62, u64::from(but & FILE != 0) << 61);
        let mut entries = [[0; 8]; 512];
        let mut found = PageSet::default();
        for batch in batches(mapping.pages()) {
            let offset = mapping.address(&batch).addr() as u64 / PAGE * 8;
            self.0.read_exact_at(entries.as_flattened_mut(), offset)?;
            for (page, entry) in batch.zip(entries.map(u64::from_ne_bytes)) {
                if entry & (present | swapped) != 0 && entry & file == 0 {
                    found.insert(page..page + 1);
                }
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_interfaces_find_exactly_the_written_pages() {
        let mut mapping = Mapping::reserve(4096, false).unwrap();
        mapping.apply_thp(false);
        let written: PageSet = (0..4096).step_by(3).map(|page| page..page + 1).collect();
        written.ranges().for_each(|pages| mapping.bytes_mut(&pages).fill(1));
        let pagemap = Pagemap::open().unwrap();
        assert_eq!(pagemap.private(&mapping).unwrap(), written);
        assert_eq!(pagemap.read(&mapping, FILE).unwrap(), written);
    }
}
