//! Forking without `exec`, and stripping the child of what it inherited.
#![expect(unsafe_code, reason = "forks, and closes descriptors that other values own")]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use linux_raw_sys::general::{CLONE_INTO_CGROUP, clone_args};
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

/// The exit code of a child that panicked, as for any Rust program.
const PANICKED: i32 = 101;

/// Proof that this process has one thread. It cannot be copied, or sent to another thread.
#[derive(Debug)]
pub struct SingleThreaded(PhantomData<*const ()>);

impl SingleThreaded {
    /// # Safety
    /// The process must have one thread, and start no other while the value exists.
    pub unsafe fn assume() -> Self {
        Self(PhantomData)
    }

    /// Runs `child` in a new process, inside `cgroup` if that is given. The child ends with it, and
    /// never returns to the caller's frames, so it runs none of their destructors.
    pub(crate) fn fork(
        &self,
        cgroup: Option<BorrowedFd>,
        child: impl FnOnce(Self) -> io::Result<()>,
    ) -> io::Result<Pid> {
        // SAFETY: there is one thread, so the child finds no lock held.
        let mut pid = cgroup.map(|cgroup| unsafe { fork_into(cgroup) });
        // A container's seccomp profile hides `clone3`, so the child has to move itself.
        if pid == Some(-1) && io::Error::last_os_error().kind() == io::ErrorKind::Unsupported {
            pid = None;
        }
        let cgroup_to_enter = cgroup.filter(|_| pid.is_none());
        // SAFETY: as above.
        let pid = pid.unwrap_or_else(|| unsafe { libc::fork() });
        if pid != 0 {
            return Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error);
        }
        // The hook has printed the message by the time that it ends the process, in any thread.
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            exit(PANICKED)
        }));
        match cgroup_to_enter.map_or(Ok(()), enter).and_then(|()| child(Self(PhantomData))) {
            Ok(()) => exit(0),
            Err(error) => {
                tracing::error!("{error}");
                exit(1)
            }
        }
    }

    /// Closes every descriptor but stdio and `keep`.
    ///
    /// # Safety
    /// Nothing may use or drop the other descriptors afterwards.
    pub(crate) unsafe fn close_all_but(&self, keep: &[RawFd]) -> io::Result<()> {
        let mut keep: Vec<_> = keep.iter().map(|fd| fd.cast_unsigned()).collect();
        keep.sort_unstable();
        let mut first = 3;
        for kept in keep.into_iter().chain([u32::MAX]) {
            if first < kept {
                // SAFETY: the caller's promise.
                if unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) } != 0 {
                    return Err(io::Error::last_os_error());
                }
            }
            first = first.max(kept.saturating_add(1));
        }
        Ok(())
    }

    /// Overwrites the environment, which may hold secrets, so that not even `/proc` shows it.
    pub(crate) fn wipe_environment(&self) {
        unsafe extern "C" {
            static mut environ: *mut *mut libc::c_char;
        }
        // SAFETY: no other thread reads it. Its strings are writable, and the list ends with a null.
        unsafe {
            let mut entry = environ;
            while !entry.is_null() && !(*entry).is_null() {
                (*entry).write_bytes(0, libc::strlen(*entry));
                entry = entry.add(1);
            }
            libc::clearenv();
        }
    }

    /// Sets up a process that is to fork many children, and wait for none.
    pub(crate) fn become_spawner(&self) {
        // SAFETY: ignoring the signal runs no code, and has the kernel reap the children. The
        // children's threads allocate too little to repay mapping an arena each.
        unsafe {
            libc::signal(libc::SIGCHLD, libc::SIG_IGN);
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }

    /// Lets a child of the spawner wait for children of its own.
    pub(crate) fn keep_zombies(&self) {
        // SAFETY: the default action runs no code.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    }
}

/// Like `fork`, with the child in `cgroup` from its start. Moving it there would take a global lock.
unsafe fn fork_into(cgroup: BorrowedFd) -> i32 {
    let arguments = clone_args {
        flags: CLONE_INTO_CGROUP,
        exit_signal: libc::SIGCHLD.cast_unsigned().into(),
        cgroup: cgroup.as_raw_fd().cast_unsigned().into(),
        // SAFETY: all of its fields are integers.
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: with no other flag this is a fork, which the caller has vouched for.
    let pid =
        unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of::<clone_args>()) };
    pid.try_into().expect("a process id fits")
}

fn enter(cgroup: BorrowedFd) -> io::Result<()> {
    let processes = rustix::fs::openat(cgroup, "cgroup.procs", OFlags::WRONLY, Mode::empty())?;
    Ok(rustix::io::write(processes, b"0").map(drop)?)
}

fn exit(code: i32) -> ! {
    // SAFETY: ends the child without running its parent's exit handlers.
    unsafe { libc::_exit(code) }
}
