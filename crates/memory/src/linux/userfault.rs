//! The few userfaultfd calls that Ramet makes (`linux/userfaultfd.h`).
#![expect(unsafe_code, reason = "raw ioctls")]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

const API: libc::Ioctl = 0xc018_aa3f;
const REGISTER: libc::Ioctl = 0xc020_aa00;
const WAKE: libc::Ioctl = 0x8010_aa02;
const COPY: libc::Ioctl = 0xc028_aa03;
const ZEROPAGE: libc::Ioctl = 0xc020_aa04;
const NEW_FROM_DEVICE: libc::Ioctl = 0xaa00;

const USER_MODE_ONLY: u32 = 1;
const FEATURE_WP_UNPOPULATED: u64 = 1 << 13;
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const MODE_MISSING: u64 = 1;
const MODE_WP: u64 = 2;

#[derive(Debug)]
pub struct Userfault(File);

impl Userfault {
    /// Reports missing pages of `bytes`, KVM's own accesses included, which takes permission.
    pub fn for_missing_pages() -> io::Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: the descriptor affects only ranges that we register.
        let direct = unsafe { userfaultfd(flags) };
        let file = direct.map(File::from).or_else(|_| {
            let device = File::options().read(true).write(true).open("/dev/userfaultfd")?;
            // SAFETY: this request takes flags by value.
            let fd = unsafe { libc::ioctl(device.as_raw_fd(), NEW_FROM_DEVICE, flags.bits()) };
            // SAFETY: on success it returns a new descriptor.
            checked(fd).map(|fd| unsafe { File::from_raw_fd(fd) })
        })?;
        Self(file).handshake(0)
    }

    /// Lets the kernel note writes by itself, with no handler. Any user may, from Linux 6.7.
    pub fn for_write_tracking() -> io::Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: the descriptor affects only ranges that we register.
        let fd = unsafe { userfaultfd(flags) }?;
        Self(fd.into()).handshake(FEATURE_WP_ASYNC | FEATURE_WP_UNPOPULATED)
    }

    pub fn report_missing(&self, bytes: *mut [u8]) -> io::Result<()> {
        self.call(REGISTER, &mut [start(bytes), bytes.len() as u64, MODE_MISSING, 0])
    }

    pub fn track_writes(&self, bytes: *mut [u8]) -> io::Result<()> {
        self.call(REGISTER, &mut [start(bytes), bytes.len() as u64, MODE_WP, 0])
    }

    /// The address of a fault, if one is waiting.
    pub fn next_fault(&self) -> io::Result<Option<u64>> {
        let mut message = [[0; 8]; 4];
        match (&self.0).read_exact(message.as_flattened_mut()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            result => result.map(|()| Some(u64::from_ne_bytes(message[2]))),
        }
    }

    pub fn wait(&self) -> io::Result<()> {
        Ok(retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None)).map(drop)?)
    }

    /// Fills the missing pages of `to` from `data`, or with zeros, and wakes those who wait for
    /// them. Pages that are there stay.
    pub fn fill(&self, to: *mut [u8], data: Option<&[u8]>) -> io::Result<()> {
        assert!(data.is_none_or(|data| data.len() == to.len()));
        let mut done = 0;
        while done < to.len() as u64 {
            let (at, left) = (start(to) + done, to.len() as u64 - done);
            let (result, progress) = if let Some(data) = data {
                let mut copy = [at, data.as_ptr().addr() as u64 + done, left, 0, 0];
                (self.call(COPY, &mut copy), copy[4])
            } else {
                let mut zero = [at, left, 0, 0];
                (self.call(ZEROPAGE, &mut zero), zero[3])
            };
            done += match result.as_ref().map_err(io::Error::kind) {
                Ok(()) => left,
                Err(io::ErrorKind::WouldBlock) => progress.cast_signed().max(0).cast_unsigned(),
                Err(io::ErrorKind::AlreadyExists) => {
                    self.call(WAKE, &mut [at, left]).map(|()| ramet_snapshot::PAGE)?
                }
                Err(_) => return result,
            };
        }
        Ok(())
    }

    fn handshake(self, features: u64) -> io::Result<Self> {
        self.call(API, &mut [0xaa, features, 0])?;
        Ok(self)
    }

    /// Every request here takes a struct of 64-bit fields, and carries its size.
    fn call(&self, request: libc::Ioctl, fields: &mut [u64]) -> io::Result<()> {
        assert_eq!(request >> 16 & 0x3fff, size_of_val(fields) as u64);
        // SAFETY: `fields` is as large as the request says. The kernel writes elsewhere only to
        // missing pages of ranges that we registered.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, fields.as_mut_ptr()) }).map(drop)
    }
}

fn start(bytes: *mut [u8]) -> u64 {
    bytes.addr() as u64
}

fn checked(result: RawFd) -> io::Result<RawFd> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
