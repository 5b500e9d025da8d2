//! Starts a process without copying the agent's address space.
//!
//! After a `fork`, the agent would fault on each page that it wrote next, and in a fresh clone those
//! faults are most of a short command's time.
#![allow(unsafe_code, reason = "a child that borrows the agent's memory until it execs")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;
use rustix::process::{Gid, Pid, Uid};
use rustix::{process, stdio, thread};

use crate::account::Account;

pub enum Executable<'a> {
    /// The first of these that can be run.
    Search(Vec<CString>),
    Open(BorrowedFd<'a>),
}

pub struct Spawn<'a> {
    pub executable: Executable<'a>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub workdir: &'a CStr,
    pub account: &'a Account,
    pub stdio: [BorrowedFd<'a>; 3],
    /// Whether stdin is to be the controlling terminal.
    pub terminal: bool,
    pub cgroup: BorrowedFd<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Process(Errno),
    Workdir(Errno),
    Exec(Errno),
}

/// All that the child uses. It is made beforehand, since the child must not allocate.
struct Child<'a> {
    spawn: &'a Spawn<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    groups: Vec<Gid>,
    failure: Option<Failure>,
}

#[repr(align(16))]
struct Stack(#[expect(dead_code, reason = "only the child uses it")] [u8; 16 << 10]);

impl Spawn<'_> {
    /// Returns once the program runs, as the leader of a new session.
    pub fn start(&self) -> Result<Pid, Failure> {
        let pointers = |strings: &[CString]| {
            strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let mut child = Child {
            spawn: self,
            argv: pointers(&self.argv),
            env: pointers(&self.env),
            groups: self.account.groups.iter().copied().map(Gid::from_raw).collect(),
            failure: None,
        };
        let mut stack = Box::<Stack>::new_uninit();
        let top = (&raw mut *stack).cast::<MaybeUninit<Stack>>().wrapping_add(1);
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: this thread sleeps until the child execs or exits, so the child has sole use of
        // `child` and `stack`, which outlive it. It only makes system calls.
        let pid = unsafe { libc::clone(enter, top.cast(), flags, (&raw mut child).cast()) };
        match (Pid::from_raw(pid.max(0)), child.failure) {
            (None, _) => Err(Failure::Process(last_errno())),
            (_, Some(failure)) => Err(failure),
            (Some(pid), None) => Ok(pid),
        }
    }
}

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `start` passes its `Child`, and does not run again until this process is done with it.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure = Some(match child.prepare() {
        Ok(()) => Failure::Exec(child.exec()),
        Err(failure) => failure,
    });
    127
}

impl Child<'_> {
    fn prepare(&self) -> Result<(), Failure> {
        self.become_workload().map_err(Failure::Process)?;
        process::chdir(self.spawn.workdir).map_err(Failure::Workdir)?;
        crate::sys::unblock_signals();
        // Last, since from here on the agent waits for a process that competes with the workloads.
        process::setpriority_process(None, 0).map_err(Failure::Process)
    }

    fn become_workload(&self) -> Result<(), Errno> {
        let Spawn { stdio: [input, output, errors], account, .. } = self.spawn;
        // Unlike being born there, moving in works when a fork bomb has filled the cgroup.
        rustix::io::write(self.spawn.cgroup, b"0")?;
        process::setsid()?;
        if self.spawn.terminal {
            process::ioctl_tiocsctty(input)?;
        }
        stdio::dup2_stdin(input)?;
        stdio::dup2_stdout(output)?;
        stdio::dup2_stderr(errors)?;
        thread::set_thread_groups(&self.groups)?;
        if (account.uid, account.gid) != (0, 0) {
            thread::set_thread_gid(Gid::from_raw(account.gid))?;
            thread::set_thread_uid(Uid::from_raw(account.uid))?;
        }
        Ok(())
    }

    fn exec(&self) -> Errno {
        let attempt = |at: c_int, path: &CStr, flags: c_int| {
            let argv = self.argv.as_ptr();
            let env = self.env.as_ptr();
            // SAFETY: both lists end in null, and point to strings that `spawn` keeps alive.
            unsafe { libc::syscall(libc::SYS_execveat, at, path.as_ptr(), argv, env, flags) };
            last_errno()
        };
        let paths = match &self.spawn.executable {
            Executable::Open(file) => return attempt(file.as_raw_fd(), c"", libc::AT_EMPTY_PATH),
            Executable::Search(paths) => paths,
        };
        let mut error = Errno::NOENT;
        for path in paths {
            match attempt(libc::AT_FDCWD, path, 0) {
                Errno::NOENT | Errno::NOTDIR => {}
                Errno::ACCESS => error = Errno::ACCESS,
                other => return other,
            }
        }
        error
    }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
