//! The host address range behind a VM's RAM: a copy-on-write view of a file, then zeroed memory.
//!
//! The whole range is first reserved as a placeholder, so that no other thread can allocate between
//! the two parts.
#![expect(unsafe_code, reason = "owns a file view and an allocation")]

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};

use ramet_snapshot::{Layer, bytes_in};
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, MEM_COMMIT, MEM_PRESERVE_PLACEHOLDER, MEM_RELEASE, MEM_REPLACE_PLACEHOLDER,
    MEM_RESERVE, MEM_RESERVE_PLACEHOLDER, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile3,
    PAGE_NOACCESS, PAGE_READWRITE, PAGE_WRITECOPY, UnmapViewOfFile, VirtualAlloc2, VirtualFree,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::error::{Result, cannot, unsupported};
use crate::layout::{Attributes, Layout};

#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    pages: u64,
    /// Where the second part starts, once the range has been split in two.
    second: Option<*mut u8>,
    /// Whether the first part is a view. Otherwise it is an allocation, or still a placeholder.
    viewed: bool,
}

// SAFETY: the mapping belongs to no thread, and `&self` gives only raw access to it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn blank(layout: &Layout) -> Result<Self> {
        Self::new(layout, None)
    }

    /// RAM that starts as `base`, a layer whose pages are in place, and is zero after it.
    pub fn new(layout: &Layout, base: Option<&Layer>) -> Result<Self> {
        // Memory is always reserved here, and has none of the other attributes.
        let plain = Attributes::default();
        if layout.zones.iter().any(|zone| {
            zone.numa_node.is_some()
                || Attributes { reserve: false, ..layout.attributes_of(zone) } != plain
        }) {
            return Err(unsupported("make memory shared, huge, mergeable or bound to a node"));
        }
        let pages = layout.pages();
        let start = allocate(null(), pages, MEM_RESERVE_PLACEHOLDER, PAGE_NOACCESS)
            .map_err(cannot("reserve address space for the guest's memory"))?;
        let mut mapping = Self { start: start.cast(), pages, second: None, viewed: false };
        if let Some(layer) = base {
            mapping.view(layer).map_err(cannot("map the snapshot's memory"))?;
        }
        let rest = base.map_or(0, Layer::pages)..pages;
        if !rest.is_empty() {
            let at = mapping.address(&rest).cast();
            let flags = MEM_COMMIT | MEM_REPLACE_PLACEHOLDER;
            allocate(at, rest.end - rest.start, flags, PAGE_READWRITE)
                .map_err(cannot("allocate the guest's memory"))?;
        }
        Ok(mapping)
    }

    pub fn address(&self, pages: &Range<u64>) -> *mut u8 {
        assert!(pages.start <= pages.end && pages.end <= self.pages, "{pages:?} is outside RAM");
        self.start.wrapping_add(bytes_in(pages.start))
    }

    pub fn raw_bytes(&self, pages: &Range<u64>) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.address(pages), bytes_in(pages.end - pages.start))
    }

    pub fn bytes_mut(&mut self, pages: &Range<u64>) -> &mut [u8] {
        // SAFETY: `&mut self` shows that no guest or device has the mapping yet.
        unsafe { &mut *self.raw_bytes(pages) }
    }

    /// Freeing memory is a courtesy, and only the balloon asks for it, which a bare guest lacks.
    pub fn discard(&self, _: &Range<u64>) {}

    fn view(&mut self, layer: &Layer) -> io::Result<()> {
        let start = self.start.cast();
        let size = bytes_in(layer.pages());
        if layer.pages() < self.pages {
            // SAFETY: this splits our own placeholder, and frees nothing.
            if unsafe { VirtualFree(start, size, MEM_RELEASE | MEM_PRESERVE_PLACEHOLDER) } == 0 {
                return Err(io::Error::last_os_error());
            }
            self.second = Some(self.start.wrapping_add(size));
        }
        let file = layer.file().as_raw_handle();
        // SAFETY: the file is open, and the section has no name and no attributes.
        let section = unsafe { CreateFileMappingW(file, null(), PAGE_WRITECOPY, 0, 0, null()) };
        // SAFETY: the handle is new, and ours to close. The view keeps the section alive.
        let section = unsafe { OwnedHandle::from_raw_handle(non_null(section)?) };
        // SAFETY: the view takes the place of our placeholder, which is exactly as large.
        let view = unsafe {
            MapViewOfFile3(
                section.as_raw_handle(),
                GetCurrentProcess(),
                start,
                0,
                size,
                MEM_REPLACE_PLACEHOLDER,
                PAGE_WRITECOPY,
                null_mut(),
                0,
            )
        };
        non_null(view.Value)?;
        self.viewed = true;
        Ok(())
    }
}

fn allocate(at: *const c_void, pages: u64, flags: u32, protection: u32) -> io::Result<*mut c_void> {
    let size = bytes_in(pages);
    let flags = MEM_RESERVE | flags;
    // SAFETY: the call takes only addresses that are free or a placeholder, which nothing uses.
    non_null(unsafe { VirtualAlloc2(null_mut(), at, size, flags, protection, null_mut(), 0) })
}

fn non_null(result: *mut c_void) -> io::Result<*mut c_void> {
    if result.is_null() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these are the parts that `new` made, and whoever used them held `self`.
        unsafe {
            if self.viewed {
                UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.start.cast() });
            } else {
                VirtualFree(self.start.cast(), 0, MEM_RELEASE);
            }
            if let Some(second) = self.second {
                VirtualFree(second.cast(), 0, MEM_RELEASE);
            }
        }
    }
}
