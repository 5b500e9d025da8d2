//! Where on the disk a file is.
#![allow(unsafe_code, reason = "the FIEMAP ioctl")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::ioctl::FS_IOC_FIEMAP;

/// The file system's blocks are pages.
pub const PAGE_SIZE: usize = 4096;
pub const PAGE: u64 = PAGE_SIZE as u64;

const EXTENTS_PER_CALL: u32 = 16;
const LAST_EXTENT: u32 = 1;

/// Pages that follow each other both in the file and on the disk.
pub struct Extent {
    pub first_in_file: u64,
    pub on_disk: Range<u64>,
}

/// `struct fiemap` of `linux/fiemap.h`, which neither libc nor linux-raw-sys has. It counts bytes.
#[derive(Default)]
#[repr(C)]
struct Fiemap {
    start: u64,
    length: u64,
    flags: u32,
    mapped_extents: u32,
    extent_count: u32,
    extents: [FiemapExtent; EXTENTS_PER_CALL as usize],
}

#[derive(Default)]
#[repr(C)]
struct FiemapExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved: [u64; 2],
    flags: u32,
    more_reserved: [u32; 3],
}

pub fn extents(file: &File) -> io::Result<Vec<Extent>> {
    let mut extents = Vec::new();
    let mut map = Fiemap { length: u64::MAX, extent_count: EXTENTS_PER_CALL, ..Fiemap::default() };
    loop {
        // SAFETY: the header is followed by as many extents as it says.
        if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP.into(), &mut map) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let found = &map.extents[..map.mapped_extents as usize];
        extents.extend(found.iter().map(|extent| Extent {
            first_in_file: extent.logical / PAGE,
            on_disk: extent.physical / PAGE..(extent.physical + extent.length) / PAGE,
        }));
        match found.last() {
            Some(last) if last.flags & LAST_EXTENT == 0 => map.start = last.logical + last.length,
            _ => return Ok(extents),
        }
    }
}
