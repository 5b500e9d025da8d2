//! Gets a VMM started in its cgroup, from whatever kind of process the caller is.
//!
//! Only a `ramet` process with one thread forks a VMM. The CLI is one. Other callers start one for
//! the purpose. A caller outside the delegated cgroup subtree may not spawn into it, and asks a
//! *spawner* inside it, which the user's service manager starts and which ends when idle.
#![expect(unsafe_code, reason = "vouches for the processes that may fork")]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ramet_protocol::poll::{Interest, Poll};
use ramet_vmm::api::{Fd, link};

use super::cgroup::Entrance;
use super::child;
use super::store::Folder;
use crate::error::Context;
use crate::{Config, Error, Result};

const SOCKET: &str = "socket";
const IDLE: Duration = Duration::from_secs(10);
const START_PATIENCE: Duration = Duration::from_secs(20);

static FORK_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// From now on VMMs get a fresh `ramet` process. A fork would carry over all of our heap, and that
/// may now hold credentials, or the copy of the environment that starting a program makes.
pub fn forbid_fork() {
    FORK_FORBIDDEN.store(true, Ordering::Relaxed);
}

/// Whether a command that is restoring VMs may start their processes without an `exec`.
pub fn may_fork(config: &Config) -> bool {
    config.may_fork && !FORK_FORBIDDEN.load(Ordering::Relaxed)
}

/// The answer is zero, or an `errno`.
type Order = (Entrance, Fd);

/// Returns the VMM's lifeline. A boot gains nothing from a fork, and its caller may have a thread
/// that is showing progress.
pub fn spawn(config: &Config, entrance: Entrance, booting: bool) -> Result<UnixStream> {
    let (lifeline, theirs) = UnixStream::pair().cannot("make a socket")?;
    let order = (entrance, Fd::new(theirs));
    let fork = may_fork(config) && !booting;
    // SAFETY: `Config::allow_fork` is the promise.
    let direct = if fork { unsafe { carry_out(&order) } } else { through_exec(config, &order) };
    match direct {
        Err(error) if error.raw_os_error() == Some(libc::EACCES) && order.0.folder.is_some() => {
            through_spawner(config, &order)?;
        }
        other => other.cannot(format_args!("start a VMM from {}", config.binary.display()))?,
    }
    Ok(lifeline)
}

unsafe fn carry_out((entrance, lifeline): &Order) -> io::Result<()> {
    let lifeline = OwnedFd::from(lifeline.file().try_clone()?).into();
    // SAFETY: the caller has only one thread.
    unsafe { child::vmm(entrance, lifeline) }
}

fn place(order: &Order, socket: &UnixStream) -> io::Result<()> {
    link::send(socket, order)?;
    match link::receive(socket)? {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

fn through_exec(config: &Config, order: &Order) -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = crate::binary::command(&config.binary, "__spawn")?
        .env_clear()
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()?;
    let placed = place(order, &ours);
    child.wait()?;
    placed
}

fn through_spawner(config: &Config, order: &Order) -> Result<()> {
    // Holding this keeps a spawner from ending, and others from starting a second one.
    let folder = Folder::claim(config.home.join("spawner")).cannot("lock the spawner")?;
    let connect = || UnixStream::connect(folder.short_path(SOCKET));
    if connect().is_err() {
        let binary = crate::binary::pin(&config.binary)
            .cannot(format_args!("find {}", config.binary.display()))?;
        // systemd expands variables in arguments, so the home folder goes as the working one.
        let output = Command::new("systemd-run")
            .args(["--user", "--quiet", "--collect", "--same-dir", "--"])
            .arg(binary)
            .arg("__spawner")
            .current_dir(&folder.path)
            .output();
        let action = "enter the delegated cgroup through systemd-run --user";
        let output = output.cannot(action)?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).trim()).cannot(action);
        }
    }
    let deadline = Instant::now() + START_PATIENCE;
    while Instant::now() < deadline {
        if let Ok(socket) = connect() {
            return place(order, &socket).cannot("start a VMM through the spawner");
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Err(Error::failed("the spawner did not start; see `journalctl --user`"))
}

/// `ramet __spawn`: takes one order on stdin.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn spawn_main() -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { take_order(&io::stdin().as_fd().try_clone_to_owned()?.into()) }
}

/// `ramet __spawner`: takes orders on a socket in the working folder, until none comes for a while.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn spawner_main() -> io::Result<()> {
    // SAFETY: ignoring the signal runs no code, and has the kernel reap our VMMs.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    let folder = Folder::open(Path::new(".").into())?;
    folder.remove_file(SOCKET)?;
    let listener = UnixListener::bind(SOCKET)?;
    loop {
        let mut poll = Poll::default();
        poll.watch(&listener, Interest::IN);
        poll.until(Instant::now() + IDLE);
        if poll.wait()?.readable(&listener) {
            // SAFETY: the caller's promise. A client that goes away has lost only its own order.
            _ = unsafe { take_order(&listener.accept()?.0) };
        } else if folder.try_lock()? {
            return folder.remove_file(SOCKET);
        }
    }
}

unsafe fn take_order(socket: &UnixStream) -> io::Result<()> {
    // SAFETY: the caller has only one thread.
    let outcome = unsafe { carry_out(&link::receive(socket)?) };
    link::send(
        socket,
        &outcome.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0),
    )
}
