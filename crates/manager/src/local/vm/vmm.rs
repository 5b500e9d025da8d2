//! A VM's process, as other commands find it. No process id is ever stored: the kernel says who
//! holds the lock on the status file.
#![expect(unsafe_code, reason = "F_GETLK has no safe wrapper")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ramet_protocol::poll::{Interest, Poll};
use ramet_protocol::wire;
use ramet_vmm::api::{Answer, Request, link};
use ramet_vmm::machine::Stop;
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::de::DeserializeOwned;

use super::{SOCKET, STATUS};
use crate::error::{Context, found};
use crate::local::store::Folder;
use crate::{Error, Result};

/// Freeing tens of gigabytes takes a while.
const EXIT_PATIENCE: Duration = Duration::from_secs(120);

const LAST_MOMENT: Duration = Duration::from_millis(250);

pub struct Vmm<'a>(pub &'a Folder);

impl Vmm<'_> {
    pub fn pid(&self) -> Result<Option<Pid>> {
        let status = found(self.0.read_only(STATUS)).cannot("open a VM's status")?;
        Ok(status.as_ref().map(lock_holder).transpose().cannot("look for a VMM")?.flatten())
    }

    /// Why it ended, if it had the chance to say.
    pub fn last_words(&self) -> Option<Stop> {
        let stop = wire::receive(self.0.read_only(STATUS).ok()?).ok()?;
        Some(if let Stop::Failed(why) = stop {
            Stop::Failed(ramet_protocol::printable(&why))
        } else {
            stop
        })
    }

    pub fn why_gone(&self) -> String {
        let silent = "its VMM was killed, or the host went down";
        self.last_words().map_or(silent.into(), |stop| stop.to_string())
    }

    /// Returns the process, to wait for.
    pub fn kill(&self) -> Result<Option<Process>> {
        Ok(self.process()?.inspect(Process::kill))
    }

    /// Gives it a moment to end by itself, so that it can leave a hint.
    pub fn dismiss(&self) -> Result<()> {
        let asked = self.process()?.filter(|_| self.dial(&Request::End).is_ok());
        asked.iter().for_each(Process::see_out);
        Ok(())
    }

    pub fn kill_and_wait(&self) -> Result<()> {
        match self.kill()?.is_none_or(|process| process.ends_within(EXIT_PATIENCE)) {
            true => Ok(()),
            false => Err(Error::failed("a VMM was killed, but is stuck in the kernel")),
        }
    }

    pub fn process(&self) -> Result<Option<Process>> {
        let Some(pid) = self.pid()? else { return Ok(None) };
        let pidfd = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
            Err(rustix::io::Errno::SRCH) => return Ok(None),
            other => other.cannot("get hold of a VMM")?,
        };
        // If it still holds the lock, its id cannot have passed to another process meanwhile.
        Ok((self.pid()? == Some(pid)).then_some(Process(pidfd)))
    }

    /// Sends a request on a new connection.
    pub fn dial(&self, request: &Request) -> Result<UnixStream> {
        let socket = self.watch()?;
        self.send(&socket, request).map(|()| socket)
    }

    pub fn send(&self, socket: &UnixStream, message: &impl serde::Serialize) -> Result<()> {
        link::send(socket, message).map_err(|error| self.lost(&error))
    }

    /// A connection that carries nothing yet, and ends when the VMM does.
    pub fn watch(&self) -> Result<UnixStream> {
        UnixStream::connect(self.0.short_path(SOCKET)).map_err(|error| self.lost(&error))
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request, patience: Duration) -> Result<T> {
        self.answer(&self.dial(request)?, patience)
    }

    pub fn answer<T: DeserializeOwned>(
        &self,
        socket: &UnixStream,
        patience: Duration,
    ) -> Result<T> {
        let answer = socket.set_read_timeout(Some(patience)).and_then(|()| link::receive(socket));
        let answer: Answer<T> = answer.map_err(|error| self.lost(&error))?;
        answer.map_err(|why| Error::failed(ramet_protocol::printable(&why)))
    }

    fn lost(&self, error: &io::Error) -> Error {
        match (error.kind(), self.last_words()) {
            (_, Some(stop)) => Error::failed(stop),
            (io::ErrorKind::WouldBlock, _) => {
                Error::failed("the VMM does not answer; `ramet rm -f` ends it")
            }
            _ => Error::failed(format_args!("lost the VMM: {error}")),
        }
    }
}

pub struct Process(OwnedFd);

impl AsRawFd for Process {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Process {
    /// Kills a process that was told to end, unless it ends in a moment.
    pub fn see_out(&self) {
        if !self.ends_within(LAST_MOMENT) {
            self.kill();
        }
    }

    fn kill(&self) {
        _ = rustix::process::pidfd_send_signal(&self.0, Signal::KILL);
    }

    pub fn ends_within(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        while Instant::now() < deadline {
            let mut poll = Poll::default();
            poll.watch(&self.0, Interest::IN);
            poll.until(deadline);
            if poll.wait().is_ok_and(|ready| ready.readable(&self.0)) {
                return true;
            }
        }
        false
    }
}

fn lock_holder(file: &File) -> io::Result<Option<Pid>> {
    let [write, unlocked] =
        [libc::F_WRLCK, libc::F_UNLCK].map(|kind| i16::try_from(kind).expect("it is small"));
    let mut lock = libc::flock { l_type: write, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the kernel reads and writes `lock`, and nothing else.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLK, &raw mut lock) } != 0 {
        return Err(io::Error::last_os_error());
    }
    if lock.l_type == unlocked {
        return Ok(None);
    }
    let elsewhere = || io::Error::other("it runs in another PID namespace");
    Pid::from_raw(lock.l_pid.max(0)).map(Some).ok_or_else(elsewhere)
}
