//! A VM's RAM, as the hypervisor and the devices see it.
#![expect(unsafe_code, reason = "hands out the host's mapping as volatile slices")]

use std::ops::Range;
use std::sync::{Arc, Mutex};

use ramet_snapshot::{PAGE, bytes_in};
use vm_memory::bitmap::Bitmap;
use vm_memory::{
    GuestAddress, GuestMemoryError, GuestMemoryRegion, GuestMemoryRegionBytes,
    GuestRegionCollection, MemoryRegionAddress, VolatileSlice,
};

use crate::error::Result;
use crate::journal::{DirtyBitmapSlice, Journal};
use crate::layout::{Layout, Span};
use crate::mapping::Mapping;
use crate::page_set::PageSet;

/// Checked access by guest-physical address.
pub type GuestMemory = GuestRegionCollection<Region>;

#[derive(Debug)]
pub struct Ram {
    layout: Layout,
    guest: GuestMemory,
    pub(crate) mapping: Arc<Mapping>,
    /// Pages given back to the host since the last capture. They changed, and left no other trace.
    discarded: Mutex<PageSet>,
    #[cfg_attr(windows, allow(dead_code, reason = "nothing rewinds there"))]
    pub(crate) journal: Arc<Journal>,
}

impl Ram {
    /// Zeroed RAM for a VM that boots.
    pub fn blank(layout: Layout) -> Result<Self> {
        layout.check()?;
        Ok(Self::new(Mapping::blank(&layout)?, layout))
    }

    /// From here on the mapping is shared, so nothing can replace a part of it.
    pub(crate) fn new(mapping: Mapping, layout: Layout) -> Self {
        let mapping = Arc::new(mapping);
        let journal = Arc::new(Journal::default());
        let region = |span| Region { span, mapping: mapping.clone(), journal: journal.clone() };
        let regions = layout.spans().into_iter().map(region).collect();
        let guest = GuestMemory::from_regions(regions).expect("spans are in order, and apart");
        Self { layout, guest, mapping, discarded: Mutex::default(), journal }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn guest(&self) -> &GuestMemory {
        &self.guest
    }

    /// Where the host has `span`. The address is valid for as long as `self` lives.
    pub fn host_address(&self, span: &Span) -> *mut u8 {
        self.mapping.address(&span.pages)
    }

    /// The pages at which the host's memory passes from one allocation or file view to another, in
    /// order. Windows does not promise that one call can span them. Linux has no such limit.
    pub fn host_boundaries(&self) -> Vec<u64> {
        #[cfg(windows)]
        return self.mapping.boundaries();
        #[cfg(not(windows))]
        Vec::new()
    }

    /// A copy of a page, which the guest may be changing meanwhile.
    #[cfg(target_os = "linux")]
    pub(crate) fn page(&self, page: u64) -> [u8; ramet_snapshot::PAGE_SIZE] {
        let mut copy = [0; _];
        // SAFETY: the page is inside the mapping, which `self` keeps alive.
        unsafe { VolatileSlice::new(self.mapping.address(&(page..page + 1)), copy.len()) }
            .copy_to(&mut copy);
        copy
    }

    /// The pages that were discarded since the last call.
    #[cfg(target_os = "linux")]
    pub(crate) fn take_discarded(&self) -> PageSet {
        std::mem::take(&mut self.discarded.lock().expect("no holder panics"))
    }

    /// Gives the whole pages among `addresses` back to the host. They then read as zeros, or as
    /// they are in the file that the VM was mapped from.
    pub fn discard(&self, addresses: Range<u64>) {
        for span in self.layout.spans() {
            let start = addresses.start.max(span.address).div_ceil(PAGE);
            let end = addresses.end.min(span.addresses().end) / PAGE;
            if start < end {
                let first = span.pages.start + (start - span.address / PAGE);
                let pages = first..first + (end - start);
                self.discarded.lock().expect("no holder panics").insert(pages.clone());
                self.mapping.discard(&pages);
            }
        }
    }
}

#[derive(Debug)]
pub struct Region {
    span: Span,
    mapping: Arc<Mapping>,
    journal: Arc<Journal>,
}

impl GuestMemoryRegionBytes for Region {}

impl GuestMemoryRegion for Region {
    type B = Journal;

    fn len(&self) -> u64 {
        self.span.addresses().end - self.span.address
    }

    fn start_addr(&self) -> GuestAddress {
        GuestAddress(self.span.address)
    }

    fn bitmap(&self) -> DirtyBitmapSlice<'_> {
        self.journal.slice_at(bytes_in(self.span.pages.start))
    }

    fn get_slice(
        &self,
        offset: MemoryRegionAddress,
        count: usize,
    ) -> std::result::Result<VolatileSlice<'_, DirtyBitmapSlice<'_>>, GuestMemoryError> {
        let pages = &self.span.pages;
        let length = bytes_in(pages.end - pages.start);
        // SAFETY: the range is inside the mapping, which `self` keeps alive. While the guest can
        // run, all access to it is volatile.
        let whole = unsafe {
            VolatileSlice::with_bitmap(self.mapping.address(pages), length, self.bitmap(), None)
        };
        let offset = usize::try_from(offset.0).or(Err(GuestMemoryError::InvalidBackendAddress))?;
        Ok(whole.subslice(offset, count)?)
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;
    use crate::layout::MMIO_HOLE;

    #[test]
    fn the_journal_has_each_page_that_was_written_on_either_side_of_the_hole() {
        let ram = Ram::blank(Layout::plain(4 << 30)).unwrap();
        ram.journal.take();
        for address in [0x4fff, MMIO_HOLE.end + 0x1000] {
            ram.guest().write_slice(&[1, 2], GuestAddress(address)).unwrap();
        }
        ram.guest().read_obj::<u64>(GuestAddress(0x9000)).unwrap();
        assert!(ram.journal.take().ranges().flatten().eq([4, 5, (MMIO_HOLE.start >> 12) + 1]));
        assert!(ram.journal.take().is_empty());
    }
}
