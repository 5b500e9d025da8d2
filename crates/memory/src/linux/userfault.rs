//! The few userfaultfd calls that Ramet makes (`linux/userfaultfd.h`).
#![expect(unsafe_code, reason = "raw ioctls")]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_WP_ASYNC, UFFD_FEATURE_WP_UNPOPULATED, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_MISSING, UFFDIO_REGISTER_MODE_WP, USERFAULTFD_IOC, uffd_msg, uffdio_api,
    uffdio_copy, uffdio_range, uffdio_register, uffdio_zeropage,
};
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_WAKE, UFFDIO_ZEROPAGE,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::ioctl::{Direction, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

#[expect(clippy::cast_possible_truncation, reason = "an ioctl's group is one byte")]
const USERFAULTFD_IOC_NEW: u32 =
    opcode::from_components(Direction::None, USERFAULTFD_IOC as u8, 0, 0);

#[derive(Debug)]
pub struct Userfault(File);

impl Userfault {
    /// Reports missing pages, KVM's own accesses included, which takes permission.
    pub fn for_missing_pages() -> io::Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: the descriptor affects only ranges that we register.
        let file = match unsafe { userfaultfd(flags) } {
            Ok(fd) => fd.into(),
            Err(_) => open_through_device(flags)?,
        };
        Self(file).handshake(0)
    }

    /// Lets the kernel note writes by itself, with no handler. Any user may, from Linux 6.7.
    pub fn for_write_tracking() -> io::Result<Self> {
        let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        // SAFETY: the descriptor affects only ranges that we register.
        let fd = unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC | user_mode_only) }?;
        Self(fd.into()).handshake(UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED)
    }

    pub fn report_missing(&self, bytes: *mut [u8]) -> io::Result<()> {
        self.register(bytes, UFFDIO_REGISTER_MODE_MISSING)
    }

    pub fn track_writes(&self, bytes: *mut [u8]) -> io::Result<()> {
        self.register(bytes, UFFDIO_REGISTER_MODE_WP)
    }

    /// The address of a fault, if one is waiting.
    pub fn next_fault(&self) -> io::Result<Option<u64>> {
        let mut bytes = [0; size_of::<uffd_msg>()];
        match (&self.0).read_exact(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        }
        // SAFETY: any bytes make a valid message. We ask for no event but page faults.
        let fault = unsafe { bytes.as_ptr().cast::<uffd_msg>().read_unaligned().arg.pagefault };
        Ok(Some(fault.address))
    }

    pub fn wait(&self) -> io::Result<()> {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None))?;
        Ok(())
    }

    /// Fills the missing pages of `to` from `data`, or with zeros, and wakes those who wait for
    /// them. Pages that are there stay. `page_size` is that of the memory behind `to`: the kernel
    /// refuses an address in the middle of a huge page.
    pub fn fill(&self, to: *mut [u8], data: Option<&[u8]>, page_size: u64) -> io::Result<()> {
        assert!(data.is_none_or(|data| data.len() == to.len()));
        let whole = range_of(to);
        let mut done = 0;
        while done < whole.len {
            let mut rest = uffdio_range { start: whole.start + done, len: whole.len - done };
            let (result, filled) = match data {
                Some(data) => self.copy(rest, data.as_ptr().expose_provenance() as u64 + done),
                None => self.map_zero_page(rest),
            };
            done += match result {
                Ok(()) => rest.len,
                // It stopped short. `filled` is an error number if it did nothing at all.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    u64::try_from(filled).unwrap_or(0)
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    self.ioctl(UFFDIO_WAKE, &mut rest)?;
                    page_size
                }
                Err(error) => return Err(error),
            };
        }
        Ok(())
    }

    fn copy(&self, to: uffdio_range, from: u64) -> (io::Result<()>, i64) {
        let mut request = uffdio_copy { dst: to.start, src: from, len: to.len, mode: 0, copy: 0 };
        let result = self.ioctl(UFFDIO_COPY, &mut request);
        (result, request.copy)
    }

    fn map_zero_page(&self, range: uffdio_range) -> (io::Result<()>, i64) {
        let mut request = uffdio_zeropage { range, mode: 0, zeropage: 0 };
        let result = self.ioctl(UFFDIO_ZEROPAGE, &mut request);
        (result, request.zeropage)
    }

    fn register(&self, bytes: *mut [u8], mode: u32) -> io::Result<()> {
        let mut request = uffdio_register { range: range_of(bytes), mode: mode.into(), ioctls: 0 };
        self.ioctl(UFFDIO_REGISTER, &mut request)
    }

    fn handshake(self, features: u32) -> io::Result<Self> {
        let mut request = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        self.ioctl(UFFDIO_API, &mut request)?;
        Ok(self)
    }

    /// `argument` is the struct that `request` is declared with.
    fn ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: each caller above passes the request's own struct. The kernel writes elsewhere
        // only to missing pages of ranges that we registered.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request.into(), &raw mut *argument) })?;
        Ok(())
    }
}

/// Where the system call is not permitted, the device may be.
fn open_through_device(flags: UserfaultfdFlags) -> io::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/userfaultfd")?;
    // SAFETY: this request takes flags by value.
    let fd = check(unsafe {
        libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW.into(), flags.bits())
    })?;
    // SAFETY: on success it returns a new descriptor.
    Ok(unsafe { File::from_raw_fd(fd) })
}

fn range_of(bytes: *mut [u8]) -> uffdio_range {
    uffdio_range { start: bytes.addr() as u64, len: bytes.len() as u64 }
}

fn check(result: RawFd) -> io::Result<RawFd> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

#[cfg(test)]
mod tests {
    use ramet_snapshot::{BATCH_PAGES, PAGE, bytes_in};

    use super::*;
    use crate::linux::pagemap::Pagemap;
    use crate::mapping::Mapping;

    /// Few hosts have a pool of huge pages, so small ones stand in. A huge page that is present
    /// shows as its first small page, and a fill that starts inside it shows in the page tables.
    #[test]
    fn a_second_fault_on_a_huge_page_skips_all_of_it() {
        let mapping = Mapping::plain(2 * BATCH_PAGES, Default::default()).unwrap();
        mapping.forbid_huge_pages(&mapping.pages());
        let all = mapping.raw_bytes(&mapping.pages());
        let faults = Userfault::for_missing_pages().unwrap();
        faults.report_missing(all).unwrap();
        faults.fill(mapping.raw_bytes(&(0..1)), None, PAGE).unwrap();

        let data = vec![1; bytes_in(2 * BATCH_PAGES)];
        faults.fill(all, Some(&data), BATCH_PAGES * PAGE).unwrap();
        let mapped = Pagemap::open().unwrap().mapped(&mapping).unwrap();
        assert!(mapped.ranges().eq([0..1, BATCH_PAGES..2 * BATCH_PAGES]));
    }
}
