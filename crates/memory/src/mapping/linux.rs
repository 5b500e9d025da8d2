//! The host address range behind a VM's RAM, on Linux.
#![expect(unsafe_code, reason = "owns a memory mapping")]

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;

use ramet_snapshot::{BATCH_PAGES, PAGE, bytes_in};
use rustix::fs::{MemfdFlags, SeekFrom};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::error::{Result, cannot};
use crate::layout::{Attributes, Layout};
use crate::page_set::PageSet;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Debug)]
pub struct Mapping {
    /// The whole reservation, which has slack so that `start` falls on a huge page.
    reserved: *mut c_void,
    start: *mut u8,
    pages: u64,
    /// The flags of plain private memory, under the VM's commit policy.
    private_flags: MapFlags,
    /// Zones that live in a memory file.
    shared: Vec<(Range<u64>, File)>,
}

// SAFETY: the mapping belongs to no thread, and `&self` gives only raw or unsafe access to it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory with the layout's attributes.
    pub fn blank(layout: &Layout) -> Result<Self> {
        let mut mapping = Self::plain(layout.pages(), layout.attributes)?;
        for (zone, pages) in layout.zone_pages() {
            let attributes = layout.attributes_of(zone);
            mapping.allocate(&pages, attributes)?;
            if attributes.mergeable {
                let advised = mapping.advise(&pages, Advice::LinuxMergeable);
                advised.map_err(cannot("make memory mergeable (KSM)"))?;
            }
            if let Some(node) = zone.numa_node {
                mapping.bind_to_node(&pages, node)?;
            }
        }
        mapping.apply_thp_policy(layout);
        Ok(mapping)
    }

    /// Plain zeroed memory. Of `attributes`, only `reserve` applies.
    pub fn plain(pages: u64, attributes: Attributes) -> Result<Self> {
        let length = bytes_in(pages + BATCH_PAGES);
        let flags = MapFlags::PRIVATE | commit_flag(attributes);
        // SAFETY: the kernel picks an address that nothing uses.
        let reserved =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), length, READ_WRITE, flags) };
        let reserved = reserved.map_err(cannot("reserve address space for the guest's memory"))?;
        let start = reserved.map_addr(|at| at.next_multiple_of(bytes_in(BATCH_PAGES))).cast();
        Ok(Self { reserved, start, pages, private_flags: flags, shared: Vec::new() })
    }

    /// Replaces `pages` with a private view of a file from `offset` on, or else with zeros.
    pub fn overlay(&mut self, pages: &Range<u64>, source: Option<(&File, u64)>) -> Result<()> {
        let mapped = self.replace(pages, source, self.private_flags);
        mapped.map_err(cannot("map the snapshot's memory"))
    }

    /// A host without transparent huge pages refuses the advice, and loses nothing by it.
    pub fn apply_thp_policy(&self, layout: &Layout) {
        let advice = if layout.thp { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        _ = self.advise(&self.pages(), advice);
    }

    /// Turns transparent huge pages off for `pages`, whatever the VM's policy.
    pub fn forbid_huge_pages(&self, pages: &Range<u64>) {
        _ = self.advise(pages, Advice::LinuxNoHugepage);
    }

    pub fn pages(&self) -> Range<u64> {
        0..self.pages
    }

    pub fn address(&self, pages: &Range<u64>) -> *mut u8 {
        assert!(pages.start <= pages.end && pages.end <= self.pages, "{pages:?} is outside RAM");
        self.start.wrapping_add(bytes_in(pages.start))
    }

    /// The page that holds a host address.
    pub fn page_at(&self, address: u64) -> u64 {
        (address - self.start.addr() as u64) / PAGE
    }

    pub fn bytes_mut(&mut self, pages: &Range<u64>) -> &mut [u8] {
        // SAFETY: `&mut self` shows that no guest or device has the mapping yet.
        unsafe { &mut *self.raw_bytes(pages) }
    }

    pub fn raw_bytes(&self, pages: &Range<u64>) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.address(pages), bytes_in(pages.end - pages.start))
    }

    /// Freeing memory is a courtesy: where the host cannot, as within a huge page, it stays.
    pub fn discard(&self, pages: &Range<u64>) {
        let shared = self.shared.iter().any(|(zone, _)| zone.contains(&pages.start));
        _ = self.advise(pages, if shared { Advice::LinuxRemove } else { Advice::LinuxDontNeed });
    }

    pub fn advise(&self, pages: &Range<u64>, advice: Advice) -> rustix::io::Result<()> {
        let bytes = self.raw_bytes(pages);
        // SAFETY: the range is ours, and stays mapped whatever the advice.
        unsafe { mm::madvise(bytes.cast(), bytes.len(), advice) }
    }

    /// The pages of shared zones that have been touched, whether mapped at present or not.
    pub fn shared_pages(&self) -> PageSet {
        let mut touched = PageSet::default();
        for (zone, file) in &self.shared {
            let mut at = 0;
            while let Ok(start) = rustix::fs::seek(file, SeekFrom::Data(at)) {
                let whole = (zone.end - zone.start) * PAGE;
                at = rustix::fs::seek(file, SeekFrom::Hole(start)).unwrap_or(whole);
                touched.insert(zone.start + start / PAGE..zone.start + at / PAGE);
            }
        }
        touched
    }

    fn allocate(&mut self, pages: &Range<u64>, attributes: Attributes) -> Result<()> {
        let Attributes { shared, hugepages, .. } = attributes;
        // Huge pages are always reserved: a pool that ran dry later would kill the VM.
        let flags = if hugepages { MapFlags::empty() } else { commit_flag(attributes) };
        let action = match hugepages {
            true => "get huge pages for the guest's memory (raise the sysctl vm.nr_hugepages)",
            false => "allocate the guest's memory",
        };
        if !shared {
            let huge = if hugepages { MapFlags::HUGETLB } else { MapFlags::empty() };
            return self
                .replace(pages, None, flags | huge | MapFlags::PRIVATE)
                .map_err(cannot(action));
        }
        let huge = if hugepages { MemfdFlags::HUGETLB } else { MemfdFlags::empty() };
        let file = rustix::fs::memfd_create("ramet-ram", MemfdFlags::CLOEXEC | huge);
        let file = File::from(file.map_err(cannot(action))?);
        file.set_len((pages.end - pages.start) * PAGE).map_err(cannot(action))?;
        self.replace(pages, Some((&file, 0)), flags | MapFlags::SHARED).map_err(cannot(action))?;
        self.shared.push((pages.clone(), file));
        Ok(())
    }

    fn replace(
        &mut self,
        pages: &Range<u64>,
        source: Option<(&File, u64)>,
        flags: MapFlags,
    ) -> rustix::io::Result<()> {
        let bytes = self.raw_bytes(pages);
        let at = bytes.cast();
        let length = bytes.len();
        let flags = flags | MapFlags::FIXED;
        // SAFETY: the range is inside our reservation, and `&mut self` shows that nothing uses it.
        unsafe {
            match source {
                Some((file, offset)) => mm::mmap(at, length, READ_WRITE, flags, file, offset)?,
                None => mm::mmap_anonymous(at, length, READ_WRITE, flags)?,
            }
        };
        Ok(())
    }

    fn bind_to_node(&mut self, pages: &Range<u64>, node: u16) -> Result<()> {
        let mut nodes = vec![0u64; usize::from(node) / 64 + 2];
        nodes[usize::from(node) / 64] = 1 << (node % 64);
        let bits = nodes.len() * 64;
        let bytes = self.raw_bytes(pages);
        let at = bytes.cast::<u8>();
        // SAFETY: the range is ours, and `nodes` is `bits` long.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                at,
                bytes.len(),
                libc::MPOL_BIND,
                nodes.as_ptr(),
                bits,
                0,
            )
        };
        match result {
            0 => Ok(()),
            _ => {
                Err(cannot("bind a memory zone to its NUMA node")(std::io::Error::last_os_error()))
            }
        }
    }
}

/// Whether the host would let a process map this much, under its limits and its overcommit policy.
pub fn check_address_space(layout: &Layout) -> Result<()> {
    Mapping::plain(layout.pages(), layout.attributes).map(drop)
}

fn commit_flag(attributes: Attributes) -> MapFlags {
    if attributes.reserve { MapFlags::empty() } else { MapFlags::NORESERVE }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `plain` mapped, and whoever used it held `self`.
        _ = unsafe { mm::munmap(self.reserved, bytes_in(self.pages + BATCH_PAGES)) };
    }
}
