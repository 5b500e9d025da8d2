//! The Linux system calls that the model makes.
//!
//! A Windows program has no C library for Linux. But under Wine it is a Linux process, and the
//! `syscall` instruction reaches the kernel.

use std::arch::{asm, naked_asm};
use std::ffi::CStr;
use std::sync::Once;

use linux_raw_sys::general::*;

const PAGE: usize = 4096;
/// A real-time signal that neither Wine nor a C library uses.
const INTERRUPT_SIGNAL: u32 = SIGRTMIN + 12;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("Linux error {0}")]
pub struct Errno(pub u32);

pub type Result<T> = std::result::Result<T, Errno>;

/// # Safety
/// As the manual says of that call. Arguments that are left out are zero.
unsafe fn syscall(number: u32, given: &[usize]) -> Result<usize> {
    let argument = |index| given.get(index).copied().unwrap_or(0_usize);
    let result: isize;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the arguments.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number as usize => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            out("rcx") _, out("r11") _,
            options(nostack),
        );
    }
    match u32::try_from(result.wrapping_neg()) {
        Ok(errno @ 1..4096) => Err(Errno(errno)),
        _ => Ok(result.cast_unsigned()),
    }
}

/// An open file descriptor, which this owns.
pub struct Fd(pub usize);

impl Fd {
    pub fn open(path: &CStr) -> Result<Self> {
        let arguments = [path.as_ptr().expose_provenance(), (O_RDWR | O_CLOEXEC) as usize];
        // SAFETY: the path ends in a zero.
        unsafe { syscall(__NR_open, &arguments) }.map(Self)
    }

    /// # Safety
    /// `argument` must be what the request takes.
    pub unsafe fn ioctl(&self, request: usize, argument: usize) -> Result<usize> {
        // SAFETY: the caller vouches for it.
        unsafe { syscall(__NR_ioctl, &[self.0, request, argument]) }
    }

    pub fn map(&self, pages: usize) -> Result<SharedMapping> {
        let size = pages * PAGE;
        let arguments = [0, size, (PROT_READ | PROT_WRITE) as usize, MAP_SHARED as usize, self.0];
        // SAFETY: the kernel chooses addresses that are free.
        unsafe { syscall(__NR_mmap, &arguments) }.map(|address| SharedMapping { address, size })
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        _ = unsafe { syscall(__NR_close, &[self.0]) };
    }
}

pub struct SharedMapping {
    address: usize,
    size: usize,
}

impl SharedMapping {
    pub fn at<T>(&self, offset: usize) -> *mut T {
        assert!(offset + size_of::<T>() <= self.size);
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

impl Drop for SharedMapping {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        _ = unsafe { syscall(__NR_munmap, &[self.address, self.size]) };
    }
}

pub fn is_mapped(address: usize, size: usize) -> bool {
    // SAFETY: with this flag the call changes nothing, and only fails on unmapped addresses.
    unsafe { syscall(__NR_msync, &[address, size, MS_ASYNC as usize]) }.is_ok()
}

pub fn thread_id() -> usize {
    // SAFETY: the call has no arguments.
    unsafe { syscall(__NR_gettid, &[]) }.expect("it cannot fail")
}

/// Ends the system call that a thread of this process is in, if there is such a thread.
pub fn interrupt(thread: usize) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(install_handler);
    // SAFETY: this reaches only our own process, whose handler does nothing.
    unsafe {
        let process = syscall(__NR_getpid, &[]).expect("it cannot fail");
        _ = syscall(__NR_tgkill, &[process, thread, INTERRUPT_SIGNAL as usize]);
    }
}

fn install_handler() {
    extern "sysv64" fn ignore() {}

    #[unsafe(naked)]
    extern "sysv64" fn return_from_handler() {
        naked_asm!("mov eax, {}", "syscall", const __NR_rt_sigreturn)
    }

    let address = |function: extern "sysv64" fn()| function as usize;
    let flags = (SA_RESTORER | SA_RESTART) as usize;
    let blocked = 0;
    let action = [address(ignore), flags, address(return_from_handler), blocked];
    let action = action.as_ptr().expose_provenance();
    let arguments = [INTERRUPT_SIGNAL as usize, action, 0, size_of_val(&blocked)];
    // SAFETY: those four words are the kernel's `struct sigaction`.
    unsafe { syscall(__NR_rt_sigaction, &arguments) }.expect("the signal is a valid one");
}
