//! A VM's process, as other commands find it. No process id is ever stored: the kernel says who
//! holds the lock on the status file.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_core::{Context, Error, Result, found};
use ramet_protocol::ipc::{self, Fd};
use ramet_protocol::{printable, wire};
use ramet_store::Folder;
use ramet_vmm::api::{Answer, Request};
use ramet_vmm::machine::Stop;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Flock, FlockType, Pid, PidfdFlags, Signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The VMM locks this file while it lives, and writes into it why it stopped.
pub const STATUS: &str = "status";
/// The VMM listens here.
pub const SOCKET: &str = "socket";
/// For requests that wait for the guest to freeze, and no more.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Freeing tens of gigabytes takes a while.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a VMM that was told to end has to leave a hint.
const GRACE: Duration = Duration::from_millis(250);

pub struct Vmm<'a> {
    /// Its VM's.
    pub folder: &'a Folder,
    /// The [`ipc::VERSION`] that it speaks.
    pub version: u32,
}

impl Vmm<'_> {
    pub fn pid(&self) -> Result<Option<Pid>> {
        let status = found(self.folder.read_only(STATUS)).cannot("open a VM's status")?;
        let Some(status) = status else { return Ok(None) };
        lock_holder(&status).cannot("look for a VMM")
    }

    pub fn process(&self) -> Result<Option<VmmProcess>> {
        let Some(pid) = self.pid()? else { return Ok(None) };
        let pidfd = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
            Err(rustix::io::Errno::SRCH) => return Ok(None),
            other => other.cannot("get hold of a VMM")?,
        };
        // If it still holds the lock, its id cannot have passed to another process meanwhile.
        Ok((self.pid()? == Some(pid)).then(|| VmmProcess(Fd::new(pidfd))))
    }

    /// Why it ended, if it had the chance to say.
    pub fn stop_reason(&self) -> Option<Stop> {
        let status = self.folder.read_only(STATUS).ok()?;
        Some(match wire::receive(status).ok()? {
            Stop::Failed(why) => Stop::Failed(printable(&why)),
            stop => stop,
        })
    }

    /// Returns the process, to wait for.
    pub fn kill(&self) -> Result<Option<VmmProcess>> {
        Ok(self.process()?.inspect(VmmProcess::kill))
    }

    /// Returns whether there was a process to kill.
    pub fn kill_and_wait(&self) -> Result<bool> {
        let Some(process) = self.kill()? else { return Ok(false) };
        if !process.ends_within(EXIT_TIMEOUT) {
            return Err(Error::failed("a VMM was killed, but is stuck in the kernel"));
        }
        Ok(true)
    }

    /// Gives it a moment to end by itself, so that it can leave a hint. Returns whether it was there.
    pub fn ask_to_end(&self) -> Result<bool> {
        let process = self.process()?;
        if self.dial(&Request::End).is_ok()
            && let Some(process) = &process
        {
            process.wait_or_kill();
        }
        Ok(process.is_some())
    }

    /// A connection that carries nothing yet, and ends when the VMM does.
    pub fn connect(&self) -> Result<UnixStream> {
        UnixStream::connect(self.folder.short_path(SOCKET)).map_err(|error| self.lost(error))
    }

    /// Sends a request on a new connection.
    pub fn dial(&self, request: &Request) -> Result<UnixStream> {
        let socket = self.connect()?;
        self.send(&socket, request)?;
        Ok(socket)
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request, timeout: Duration) -> Result<T> {
        self.receive(&self.dial(request)?, timeout)
    }

    pub fn send(&self, socket: &UnixStream, message: &impl Serialize) -> Result<()> {
        ipc::send_as(self.version, socket, message).map_err(|error| self.lost(error))
    }

    pub fn receive<T: DeserializeOwned>(
        &self,
        socket: &UnixStream,
        timeout: Duration,
    ) -> Result<T> {
        let receive = || {
            socket.set_read_timeout(Some(timeout))?;
            ipc::receive_as::<Answer<T>>(self.version, socket)
        };
        receive().map_err(|error| self.lost(error))?.map_err(|why| Error::failed(printable(&why)))
    }

    fn lost(&self, error: io::Error) -> Error {
        match (error.kind(), self.stop_reason()) {
            (_, Some(stop)) => Error::failed(stop),
            (io::ErrorKind::WouldBlock, _) => {
                Error::failed("the VMM does not answer; removing its VM by force ends it")
            }
            _ => Error::failed(format_args!("lost the VMM: {error}")),
        }
    }
}

/// A pidfd, which never comes to stand for another process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmmProcess(Fd);

impl VmmProcess {
    /// Kills a process that was told to end, unless it ends in a moment.
    pub fn wait_or_kill(&self) {
        if !self.ends_within(GRACE) {
            self.kill();
        }
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).ok();
        let mut process = [PollFd::new(self.0.file(), PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut process, timeout.as_ref())) == Ok(1)
    }

    fn kill(&self) {
        _ = rustix::process::pidfd_send_signal(self.0.file(), Signal::KILL);
    }
}

fn lock_holder(file: &File) -> io::Result<Option<Pid>> {
    let Some(lock) = rustix::process::fcntl_getlk(file, &Flock::from(FlockType::WriteLock))? else {
        return Ok(None);
    };
    lock.pid.map(Some).ok_or_else(|| io::Error::other("it runs in another PID namespace"))
}
