//! A spawner inside the user's delegated cgroup subtree.
//!
//! A login session lies outside that subtree, and may not start processes in it. The user's service
//! manager may, so it is asked to start this spawner, which ends when it has been idle for a while.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use crate::binary;
use crate::error::Error;
use crate::fork::SingleThreaded;
use crate::order::{self, Job, Order};

pub(crate) const ROLE: &str = "__delegated-spawner";
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const START_TIMEOUT: Duration = Duration::from_secs(20);

/// `folder` holds the spawner's socket.
pub(crate) fn place<J: Job>(binary: &Path, folder: &Path, order: &Order<J>) -> Result<(), Error> {
    // Holding this lock keeps a spawner from ending, and others from starting a second one.
    let lock = || {
        std::fs::create_dir_all(folder)?;
        let locked = File::open(folder)?;
        locked.lock().map(|()| locked)
    };
    let locked = lock().map_err(Error::Spawner)?;
    let connect = || UnixStream::connect(socket_path(&locked));
    if let Ok(socket) = connect() {
        return order::place(order, &socket);
    }
    start(binary, folder)?;
    let deadline = Instant::now() + START_TIMEOUT;
    while Instant::now() < deadline {
        if let Ok(socket) = connect() {
            return order::place(order, &socket);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Err(Error::Systemd(io::Error::other("the spawner did not start; see `journalctl --user`")))
}

fn start(binary: &Path, folder: &Path) -> Result<(), Error> {
    let pinned =
        binary::pin(binary).map_err(|source| Error::Binary { binary: binary.into(), source })?;
    // systemd expands variables in arguments, so the folder goes as the working one.
    let output = Command::new("systemd-run")
        .args(["--user", "--quiet", "--collect", "--same-dir", "--"])
        .arg(pinned)
        .arg(ROLE)
        .current_dir(folder)
        // Under cron or sudo these are unset, or another user's.
        .env("XDG_RUNTIME_DIR", format!("/run/user/{}", rustix::process::getuid().as_raw()))
        .env_remove("DBUS_SESSION_BUS_ADDRESS")
        .output()
        .map_err(Error::Systemd)?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(Error::Systemd(io::Error::other(said.trim())));
    }
    Ok(())
}

/// Takes orders on a socket in the working folder, until none comes for a while.
pub fn serve_delegated<J: Job>(single_threaded: SingleThreaded) -> io::Result<()> {
    #[expect(unsafe_code, reason = "closes what the service manager left open")]
    // SAFETY: nothing in this process has opened a descriptor yet.
    unsafe { single_threaded.close_all_but(&[]) }?;
    let folder = File::open(".")?;
    _ = std::fs::remove_file(socket_path(&folder));
    let listener = UnixListener::bind(socket_path(&folder))?;
    order::detach(&single_threaded)?;
    let timeout = Timespec::try_from(IDLE_TIMEOUT).map_err(io::Error::other)?;
    loop {
        let mut watched = [PollFd::new(&listener, PollFlags::IN)];
        if retry_on_intr(|| poll(&mut watched, Some(&timeout)))? > 0 {
            let (client, _) = listener.accept()?;
            let own = [folder.as_raw_fd(), listener.as_raw_fd()];
            // A client that goes away has lost only its own order.
            _ = order::take::<J>(&single_threaded, &client, &own);
        } else if folder.try_lock().is_ok() {
            return std::fs::remove_file(socket_path(&folder));
        }
    }
}

/// A path that fits a socket address, however deep the folder is.
fn socket_path(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd()).into()
}
