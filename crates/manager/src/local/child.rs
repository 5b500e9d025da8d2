//! Child processes that never `exec`: the VMM, its network, and the janitor that tidies up after a
//! throwaway VM.
#![expect(unsafe_code, reason = "forks, and strips the child of what it inherited")]

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use super::cgroup::Entrance;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Starts a VMM that is in its cgroup before it does anything else.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn vmm(entrance: &Entrance, lifeline: UnixStream) -> io::Result<()> {
    let cgroup = entrance.folder.as_ref().map(|folder| folder.file().as_raw_fd());
    // SAFETY: the caller's promise.
    unsafe {
        detached(cgroup, || {
            entrance.tasks.iter().try_for_each(|tasks| tasks.file().write_all(b"0"))?;
            disinherit(Some(lifeline.as_raw_fd()))?;
            rustix::thread::set_name(c"ramet-vmm")?;
            ramet_vmm::process::main(lifeline)
        })
    }
}

/// Starts the process of a VM's network, with `orders` as its stdin.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn network(orders: UnixStream, serve: fn() -> io::Result<()>) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        detached(None, || {
            disinherit(Some(orders.as_raw_fd()))?;
            rustix::stdio::dup2_stdin(orders)?;
            rustix::thread::set_name(c"ramet-network")?;
            serve()
        })
    }
}

/// Does `work` in the background, with no descriptor but `keep`: the caller's caller may be waiting
/// on any other.
///
/// # Safety
/// No other thread may hold a lock that `work` takes. The allocator's is looked after.
pub unsafe fn janitor(keep: Option<RawFd>, work: impl FnOnce()) -> io::Result<()> {
    let (mut left, writer) = io::pipe()?;
    // SAFETY: the caller's promise.
    unsafe { detached(None, || disinherit(keep).map(|()| work())) }?;
    // Until it has left our process group, whoever ends that once we have answered would end it too.
    drop(writer);
    left.read_to_end(&mut Vec::new()).map(drop)
}

unsafe fn detached(
    cgroup: Option<RawFd>,
    child: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let pid = match cgroup {
        // SAFETY: the caller has seen to it that the child can go on alone.
        None => unsafe { libc::fork() }.into(),
        Some(cgroup) => {
            // The fields of `struct clone_args`.
            let mut arguments = [0u64; 11];
            (arguments[0], arguments[4]) =
                (CLONE_INTO_CGROUP, libc::SIGCHLD.cast_unsigned().into());
            arguments[10] = cgroup.cast_unsigned().into();
            // SAFETY: as above. With no other flag this is a fork.
            unsafe {
                libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments))
            }
        }
    };
    match pid {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            // Unwinding would run the parent's destructors, and remove what it is building.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            // SAFETY: ends the child without running the parent's exit handlers.
            unsafe { libc::_exit((!matches!(outcome, Ok(Ok(())))).into()) }
        }
        _ => Ok(()),
    }
}

/// Leaves the parent's session and folder, wipes its environment, and closes all but `keep`.
fn disinherit(keep: Option<RawFd>) -> io::Result<()> {
    unsafe extern "C" {
        static mut environ: *mut *mut libc::c_char;
    }
    rustix::process::setsid()?;
    rustix::process::chdir("/")?;
    let null = OwnedFd::from(std::fs::File::options().read(true).write(true).open("/dev/null")?);
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    drop(null);

    let keep = keep.map_or(2, RawFd::cast_unsigned);
    // SAFETY: the child is alone, and never returns to the owners of these descriptors. The strings
    // of the environment are writable, and the list of them ends with a null.
    unsafe {
        for (first, last) in [(3, keep - 1), (keep + 1, u32::MAX)] {
            if first <= last && libc::syscall(libc::SYS_close_range, first, last, 0) != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            (*entry).write_bytes(0, libc::strlen(*entry));
            entry = entry.add(1);
        }
        libc::clearenv();
    }
    Ok(())
}
