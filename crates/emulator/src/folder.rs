//! The files of an emulated host.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use crate::error::{Error, HostFailure, Result, cannot};

pub const SOCKET: &str = "socket";
pub const PLAN: &str = "plan";
pub const PID: &str = "pid";
pub const DISK: &str = "disk.img";
pub const INITRAMFS: &str = "initramfs";
pub const CONSOLE: &str = "console.log";
/// The stderr of the supervisor and of QEMU. It is locked for as long as either lives.
const LOG: &str = "supervisor.log";
const TAIL_LINES: usize = 15;

#[derive(Clone, Copy)]
pub struct Folder<'a>(pub &'a Path);

impl Folder<'_> {
    pub fn path(self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn create(self) -> Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.0)
            .map_err(cannot("create", self.0))
    }

    /// The locked log, unless a host is starting, running or ending.
    pub fn try_lock(self) -> Result<Option<File>> {
        let path = self.path(LOG);
        let log = File::options().append(true).create(true).open(&path);
        let log = log.map_err(cannot("open", &path))?;
        match log.try_lock() {
            Ok(()) => Ok(Some(log)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(cannot("lock", &path)(error)),
        }
    }

    pub fn listen(self) -> Result<UnixListener> {
        _ = fs::remove_file(self.path(SOCKET));
        self.at_socket(UnixListener::bind).map_err(cannot("listen on", &self.path(SOCKET)))
    }

    /// None if nothing listens.
    pub fn connect(self) -> Result<Option<UnixStream>> {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        match self.at_socket(UnixStream::connect) {
            Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => Ok(None),
            other => other.map(Some).map_err(cannot("connect to", &self.path(SOCKET))),
        }
    }

    /// A socket's address holds only 108 bytes, and the folder's path may be longer.
    fn at_socket<T>(self, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(self.0)?;
        open(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
    }

    /// That of the latest supervisor, which may have ended.
    pub fn supervisor_pid(self) -> Option<Pid> {
        let text = fs::read_to_string(self.path(PID)).ok()?;
        text.parse().ok().filter(|pid| *pid > 1).and_then(Pid::from_raw)
    }

    /// An error that ends with what the host last said.
    pub fn failure(self, failure: HostFailure) -> Error {
        let logs = [LOG, CONSOLE].into_iter().filter_map(|name| tail(&self.path(name))).collect();
        Error::Host { failure, logs }
    }
}

/// The last lines of a log, under its name. None if it is missing or empty.
fn tail(log: &Path) -> Option<String> {
    let text = fs::read(log).ok().filter(|text| !text.is_empty())?;
    let text = String::from_utf8_lossy(&text);
    let lines: Vec<_> = text.lines().collect();
    let last = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
    Some(format!("\n{}:\n{}", log.display(), ramet_protocol::printable(&last)))
}
