//! The host address range behind a VM's RAM: copy-on-write views of files, and zeroed memory.
//!
//! The whole range is first reserved as a placeholder, and each part then replaces a piece of that.
//! So no other thread can allocate between two parts, and a view can start on any page, where it
//! would otherwise need a multiple of 64 KiB.
#![expect(unsafe_code, reason = "owns file views and allocations")]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};

use ramet_snapshot::bytes_in;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, MEM_COMMIT, MEM_PRESERVE_PLACEHOLDER, MEM_RELEASE, MEM_REPLACE_PLACEHOLDER,
    MEM_RESERVE, MEM_RESERVE_PLACEHOLDER, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile3,
    PAGE_NOACCESS, PAGE_READWRITE, PAGE_WRITECOPY, UnmapViewOfFile, VirtualAlloc2, VirtualFree,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::error::{Result, cannot, unsupported};
use crate::layout::{Attributes, Layout};

/// Pages of RAM, and the file and offset that they come from. With none, they are zero.
pub type Backing<'a> = (Range<u64>, Option<(&'a File, u64)>);

#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    pages: u64,
    /// In order, with no gaps.
    parts: Vec<Part>,
}

/// What Windows makes and frees in one call.
#[derive(Debug)]
struct Part {
    first_page: u64,
    /// Otherwise it is an allocation, or still a placeholder.
    is_view: bool,
}

// SAFETY: the mapping belongs to no thread, and `&self` gives only raw access to it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn blank(layout: &Layout) -> Result<Self> {
        Self::new(layout, [(0..layout.pages(), None)])
    }

    /// `backings` cover all of RAM, in order.
    pub fn new<'a>(
        layout: &Layout,
        backings: impl IntoIterator<Item = Backing<'a>>,
    ) -> Result<Self> {
        // Memory is always reserved here, and has none of the other attributes.
        let plain = Attributes::default();
        if layout.zones.iter().any(|zone| {
            zone.numa_node.is_some()
                || Attributes { reserve: false, ..layout.attributes_of(zone) } != plain
        }) {
            return Err(unsupported("make memory shared, huge, mergeable or bound to a node"));
        }
        let pages = layout.pages();
        let start = allocate(null(), bytes_in(pages), MEM_RESERVE_PLACEHOLDER, PAGE_NOACCESS)
            .map_err(cannot("reserve address space for the guest's memory"))?;
        let parts = vec![Part { first_page: 0, is_view: false }];
        let mut mapping = Self { start: start.cast(), pages, parts };
        for (index, (pages, file)) in backings.into_iter().enumerate() {
            assert_eq!(pages.start, mapping.parts[index].first_page, "there is a gap");
            let at = mapping.address(&pages).cast();
            let size = bytes_in(pages.end - pages.start);
            if pages.end < mapping.pages {
                split_placeholder(at, size).map_err(cannot("divide the guest's memory"))?;
                mapping.parts.push(Part { first_page: pages.end, is_view: false });
            }
            if let Some((file, offset)) = file {
                view(at, size, file, offset).map_err(cannot("map the snapshot's memory"))?;
                mapping.parts[index].is_view = true;
            } else {
                allocate(at, size, MEM_COMMIT | MEM_REPLACE_PLACEHOLDER, PAGE_READWRITE)
                    .map_err(cannot("allocate the guest's memory"))?;
            }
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

    pub fn boundaries(&self) -> Vec<u64> {
        self.parts[1..].iter().map(|part| part.first_page).collect()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        for Part { first_page, is_view } in &self.parts {
            let at = self.start.wrapping_add(bytes_in(*first_page)).cast();
            // SAFETY: `new` made this part, and whoever used it held `self`.
            unsafe {
                if *is_view {
                    UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: at });
                } else {
                    VirtualFree(at, 0, MEM_RELEASE);
                }
            }
        }
    }
}

/// Makes the first `size` bytes of the placeholder at `at` a placeholder of their own.
fn split_placeholder(at: *mut c_void, size: usize) -> io::Result<()> {
    // SAFETY: with these flags, the call frees nothing.
    match unsafe { VirtualFree(at, size, MEM_RELEASE | MEM_PRESERVE_PLACEHOLDER) } {
        0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Replaces the placeholder at `at`, which has exactly this size.
fn view(at: *const c_void, size: usize, file: &File, offset: u64) -> io::Result<()> {
    let file = file.as_raw_handle();
    // SAFETY: the file is open, and the section has no name and no attributes.
    let section = unsafe { CreateFileMappingW(file, null(), PAGE_WRITECOPY, 0, 0, null()) };
    // SAFETY: the handle is new, and ours to close. The view keeps the section alive.
    let section = unsafe { OwnedHandle::from_raw_handle(non_null(section)?) };
    // SAFETY: the call takes only a placeholder, which nothing uses.
    let view = unsafe {
        MapViewOfFile3(
            section.as_raw_handle(),
            GetCurrentProcess(),
            at,
            offset,
            size,
            MEM_REPLACE_PLACEHOLDER,
            PAGE_WRITECOPY,
            null_mut(),
            0,
        )
    };
    non_null(view.Value).map(drop)
}

fn allocate(at: *const c_void, size: usize, flags: u32, access: u32) -> io::Result<*mut c_void> {
    let flags = MEM_RESERVE | flags;
    // SAFETY: the call takes only addresses that are free or a placeholder, which nothing uses.
    non_null(unsafe { VirtualAlloc2(null_mut(), at, size, flags, access, null_mut(), 0) })
}

fn non_null(result: *mut c_void) -> io::Result<*mut c_void> {
    if result.is_null() { Err(io::Error::last_os_error()) } else { Ok(result) }
}
