//! Asks the kernel what backs each page of a mapping (`linux/fs.h`, `PAGEMAP_SCAN`).
#![expect(unsafe_code, reason = "a raw ioctl")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_PFNZERO, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WRITTEN,
    PM_SCAN_WP_MATCHING, PROCFS_IOCTL_MAGIC, page_region, pm_scan_arg,
};
use ramet_snapshot::{PAGE, batches};
use rustix::ioctl::opcode;

use crate::mapping::Mapping;
use crate::page_set::PageSet;
use crate::runs::append;

const PAGEMAP_SCAN: u32 = opcode::read_write::<pm_scan_arg>(PROCFS_IOCTL_MAGIC, 16);

/// The bits of an entry that is read from the file (`Documentation/admin-guide/mm/pagemap.rst`).
const ENTRY_PRESENT: u64 = 1 << 63;
const ENTRY_SWAPPED: u64 = 1 << 62;
const ENTRY_FILE: u64 = 1 << 61;

/// The pages of a mapping that do not come from a file. Each list is in ascending order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct AnonymousPages {
    /// Those that have memory of their own, resident or swapped out.
    pub private: Vec<Range<u64>>,
    /// Those of `private` that may have been written since they were last write-protected.
    pub written: Vec<Range<u64>>,
    /// Those that map the kernel's shared zero page. Before Linux 6.7, they count as private.
    pub zero: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Query {
    Mapped,
    Anonymous,
    /// Also tells written pages from the rest, and write-protects them.
    AnonymousAndProtect,
}

#[derive(Debug)]
pub struct Pagemap(File);

impl Pagemap {
    pub fn open() -> io::Result<Self> {
        File::open("/proc/self/pagemap").map(Self)
    }

    /// The pages that are mapped at all.
    pub fn mapped(&self, mapping: &Mapping) -> io::Result<PageSet> {
        let mut mapped = PageSet::default();
        self.visit(mapping, Query::Mapped, |pages, _| mapped.insert(pages))?;
        Ok(mapped)
    }

    /// Every private page counts as written.
    pub fn anonymous(&self, mapping: &Mapping) -> io::Result<AnonymousPages> {
        self.classify(mapping, Query::Anonymous)
    }

    /// For a mapping whose writes userfaultfd tracks. The next call reports only later writes.
    pub fn anonymous_and_protect(&self, mapping: &Mapping) -> io::Result<AnonymousPages> {
        self.classify(mapping, Query::AnonymousAndProtect)
    }

    fn classify(&self, mapping: &Mapping, query: Query) -> io::Result<AnonymousPages> {
        let mut found = AnonymousPages::default();
        self.visit(mapping, query, |pages, categories| {
            if categories & u64::from(PAGE_IS_PFNZERO) != 0 {
                append(&mut found.zero, pages);
                return;
            }
            if query == Query::Anonymous || categories & u64::from(PAGE_IS_WRITTEN) != 0 {
                append(&mut found.written, pages.clone());
            }
            append(&mut found.private, pages);
        })?;
        Ok(found)
    }

    /// Calls `visitor` with each run of pages that `query` matches, and its `PAGE_IS_*` bits.
    fn visit(
        &self,
        mapping: &Mapping,
        query: Query,
        mut visitor: impl FnMut(Range<u64>, u64),
    ) -> io::Result<()> {
        match self.scan(mapping, query, &mut visitor) {
            // Before Linux 6.7, which cannot track writes either.
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
                self.read_entries(mapping, query, visitor)
            }
            result => result,
        }
    }

    fn scan(
        &self,
        mapping: &Mapping,
        query: Query,
        mut visitor: impl FnMut(Range<u64>, u64),
    ) -> io::Result<()> {
        let (flags, excluded, reported) = match query {
            Query::Mapped => (0, 0, 0),
            Query::Anonymous => (0, PAGE_IS_FILE, PAGE_IS_PFNZERO),
            Query::AnonymousAndProtect => {
                (PM_SCAN_WP_MATCHING, PAGE_IS_FILE, PAGE_IS_PFNZERO | PAGE_IS_WRITTEN)
            }
        };
        let mut regions = [page_region { start: 0, end: 0, categories: 0 }; 512];
        let start = mapping.address(&mapping.pages()).addr() as u64;
        let mut arguments = pm_scan_arg {
            size: size_of::<pm_scan_arg>() as u64,
            flags: flags.into(),
            start,
            end: start + mapping.pages().end * PAGE,
            walk_end: 0,
            vec: 0,
            vec_len: regions.len() as u64,
            max_pages: 0,
            category_inverted: excluded.into(),
            category_mask: excluded.into(),
            category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
            return_mask: reported.into(),
        };
        while arguments.start < arguments.end {
            arguments.vec = regions.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: the kernel writes to `arguments`, and to at most `vec_len` regions.
            let count =
                unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN.into(), &raw mut arguments) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            for region in &regions[..count] {
                let pages = mapping.page_at(region.start)..mapping.page_at(region.end);
                visitor(pages, region.categories);
            }
            arguments.start = arguments.walk_end;
        }
        Ok(())
    }

    fn read_entries(
        &self,
        mapping: &Mapping,
        query: Query,
        mut visitor: impl FnMut(Range<u64>, u64),
    ) -> io::Result<()> {
        let excluded = if query == Query::Mapped { 0 } else { ENTRY_FILE };
        let mut entries = [[0; 8]; 512];
        for batch in batches(mapping.pages()) {
            let offset = mapping.address(&batch).addr() as u64 / PAGE * 8;
            self.0.read_exact_at(entries.as_flattened_mut(), offset)?;
            for (page, entry) in batch.zip(entries.map(u64::from_ne_bytes)) {
                if entry & (ENTRY_PRESENT | ENTRY_SWAPPED) != 0 && entry & excluded == 0 {
                    visitor(page..page + 1, PAGE_IS_WRITTEN.into());
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_interfaces_find_exactly_the_written_pages() {
        let mut mapping = Mapping::plain(4096, Default::default()).unwrap();
        mapping.forbid_huge_pages(&mapping.pages());
        let written: Vec<_> = (0..4096).step_by(3).map(|page| page..page + 1).collect();
        for pages in &written {
            mapping.bytes_mut(pages).fill(1);
        }
        let pagemap = Pagemap::open().unwrap();
        assert_eq!(pagemap.anonymous(&mapping).unwrap().private, written);
        let mut read = Vec::new();
        pagemap.read_entries(&mapping, Query::Anonymous, |pages, _| read.push(pages)).unwrap();
        assert_eq!(read, written);
    }
}
