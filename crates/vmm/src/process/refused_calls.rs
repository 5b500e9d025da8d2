//! Makes a system call that seccomp refuses fail with EPERM, and says so in the process's log.
//!
//! A filter that only returned the error would leave no trace of why something went wrong.
#![expect(unsafe_code, reason = "a signal handler that edits the interrupted thread's registers")]

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// A thread that keeps trying must not fill the log.
pub const MAX_LINES: u64 = 20;
/// The `si_code` of a SIGSYS that a filter has raised.
const SYS_SECCOMP: c_int = 1;

/// Takes effect for the whole process. Only the first call, which precedes every filter, does anything.
pub fn log_to_stderr() -> io::Result<()> {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    let install = || {
        // SAFETY: all zeros are a valid `sigaction`, with an empty mask.
        let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
        action.sa_sigaction = on_refused_call as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        // SAFETY: the handler neither allocates nor locks, and makes only a call that every filter allows.
        unsafe { libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut()) == 0 }
    };
    if *INSTALLED.get_or_init(install) {
        return Ok(());
    }
    Err(io::Error::other("cannot handle SIGSYS, by which seccomp reports a refused call"))
}

extern "C" fn on_refused_call(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    static REFUSALS: AtomicU64 = AtomicU64::new(0);
    // SAFETY: with `SA_SIGINFO` the kernel passes both, on this thread's stack.
    let (info, context) = unsafe { (&*info, &mut *context.cast::<libc::ucontext_t>()) };
    if info.si_code != SYS_SECCOMP {
        return;
    }
    // The kernel leaves the registers as they were at the call, whose result goes where its number was.
    let registers = &mut context.uc_mcontext.gregs;
    let call = std::mem::replace(&mut registers[libc::REG_RAX as usize], -i64::from(libc::EPERM));
    if REFUSALS.fetch_add(1, Ordering::Relaxed) >= MAX_LINES {
        return;
    }
    let mut line = io::Cursor::new([0; 96]);
    _ = write!(line, "seccomp: refused system call {call}");
    if call == libc::SYS_ioctl {
        _ = write!(line, " (ioctl {:#x})", registers[libc::REG_RSI as usize] & 0xffff_ffff);
    }
    _ = writeln!(line);
    let length = usize::try_from(line.position()).unwrap_or(0);
    // Unlike `io::stderr`, this takes no lock and leaves `errno` alone.
    _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..length]);
}
