//! How a child's life is tied to its parent's, or cut loose from it.
#![allow(unsafe_code, reason = "set-up between fork and exec")]

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{self, Signal};
use vmm_sys_util::signal::create_sigset;

/// The child gets its own session, and holds none of the caller's pipes open.
pub fn detach(command: &mut Command) {
    let set_up = || {
        process::setsid()?;
        // SAFETY: this only sets a flag on descriptors. Kernels that lack the call ignore it.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(set_up) };
}

/// The signals that ask for an orderly end, as at a logout or a shutdown of the real machine.
pub const TERMINATION_SIGNALS: [libc::c_int; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// The child is killed when the thread that spawns it ends. It leaves [`TERMINATION_SIGNALS`] to its parent,
/// since a service manager sends them to both at once.
pub fn kill_with_parent(command: &mut Command) {
    let parent = process::getpid();
    let blocked = create_sigset(&TERMINATION_SIGNALS).expect("the signals exist");
    let set_up = move || {
        // SAFETY: the set is initialized, and the old one is not asked for.
        unsafe { libc::sigprocmask(libc::SIG_BLOCK, &raw const blocked, std::ptr::null_mut()) };
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(set_up) };
}
