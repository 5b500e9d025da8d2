//! The caller's side: reaches the supervisor, and starts one if there is none.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use ramet_protocol::service::{Outcome, Service};
use ramet_protocol::{printable, wire};
use rustix::process::{Pid, Signal};

use crate::folder::{Folder, PID};
use crate::greeting::{Answer, Build, Hello, Status};
use crate::launch::launch;
use crate::supervisor::{BOOT_LIMIT, SHUTDOWN_LIMIT};
use crate::{Config, Error, Result, Version, cannot};

/// Enough for one host to end and the next to start.
const PATIENCE: Duration = SHUTDOWN_LIMIT.saturating_add(BOOT_LIMIT).saturating_add(MARGIN);
const MARGIN: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Debug)]
pub struct Emulator {
    config: Config,
}

impl Emulator {
    pub fn new(config: Config) -> Self {
        Self { config }
    }

    /// Opens a stream to the host's agent, after starting the host if need be.
    /// The [`Outcome`] of `Inetd` and `Tcp` is read here. Other answers are left to the caller.
    pub fn connect(&self, service: &Service) -> Result<UnixStream> {
        let stream = self.admission()?;
        let request = || -> io::Result<Outcome> {
            wire::send(&stream, service)?;
            let outcome = match service {
                Service::Inetd { .. } | Service::Tcp { .. } => wire::receive(&stream)?,
                _ => Ok(()),
            };
            stream.set_read_timeout(None).map(|()| outcome)
        };
        let folder = Folder(&self.config.folder);
        let outcome = request().map_err(|why| folder.failure(format!("did not answer: {why}")))?;
        outcome.map(|()| stream).map_err(|why| Error::Refused(printable(&why)))
    }

    /// None if the host is not running.
    pub fn status(&self) -> Result<Option<Status>> {
        Self::status_in(&self.config.folder)
    }

    /// Shuts the host down, with its VMs. Returns whether it was running.
    pub fn stop(&self) -> Result<bool> {
        Self::stop_in(&self.config.folder)
    }

    /// [`Self::status`], for a caller that has no stock and should not download one.
    pub fn status_in(folder: &Path) -> Result<Option<Status>> {
        let folder = Folder(folder);
        let Some(stream) = folder.dial()? else { return Ok(None) };
        match greet(folder, &stream, &Hello::Status)? {
            Some(Answer::Status(status)) => Ok(Some(status)),
            _ => Ok(None),
        }
    }

    /// [`Self::stop`], for a caller that has no stock and should not download one.
    pub fn stop_in(folder: &Path) -> Result<bool> {
        let folder = Folder(folder);
        let (started, mut target, mut asked) = (Instant::now(), None, false);
        let mut found = false;
        while folder.0.exists() && folder.claim()?.is_none() {
            found = true;
            let current = supervisor(folder);
            target = target.or(current);
            // Another caller has already started the next host, which is theirs to keep.
            if current != target {
                break;
            }
            if !asked && let Some(stream) = folder.dial()? {
                asked = wire::send(stream, &Hello::Stop).is_ok();
            }
            if started.elapsed() > SHUTDOWN_LIMIT + MARGIN * 2 {
                return Err(folder.failure("does not end, even when killed"));
            }
            if let Some(pid) = target.filter(|_| started.elapsed() > SHUTDOWN_LIMIT + MARGIN) {
                _ = rustix::process::kill_process(pid, Signal::KILL);
            }
            std::thread::sleep(RETRY);
        }
        Ok(found)
    }

    /// A connection that the supervisor has counted as a stream, so it will not end the host now.
    fn admission(&self) -> Result<UnixStream> {
        let (folder, binary) = (Folder(&self.config.folder), &self.config.ramet_binary);
        let build = Build::of(binary).map_err(cannot("read", binary))?;
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let (mut stream, mut launched) = (folder.dial()?, false);
            if stream.is_none() {
                folder.create()?;
                stream = folder.claim()?.map(|log| launch(&self.config, build, log)).transpose()?;
                launched = stream.is_some();
            }
            if let Some(stream) = stream {
                match greet(folder, &stream, &Hello::Stream(build, Version::CURRENT))? {
                    Some(Answer::Version(theirs)) => {
                        theirs.check()?;
                        return Ok(stream);
                    }
                    Some(Answer::AdmittedByFirstRelease) => Version::FIRST.check()?,
                    Some(Answer::Stale) => return Err(Error::Stale),
                    _ if launched => return Err(folder.failure("did not start")),
                    _ => {}
                }
            }
            std::thread::sleep(RETRY);
        }
        Err(unresponsive(folder))
    }
}

/// None if the supervisor hung up.
fn greet(folder: Folder, stream: &UnixStream, hello: &Hello) -> Result<Option<Answer>> {
    let exchange = || {
        stream.set_read_timeout(Some(PATIENCE))?;
        wire::send(stream, hello)?;
        wire::receive(stream)
    };
    match exchange() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(unresponsive(folder)),
        answer => Ok(answer.ok()),
    }
}

fn unresponsive(folder: Folder) -> Error {
    folder.failure("does not answer; `ramet host stop` ends it")
}

fn supervisor(folder: Folder) -> Option<Pid> {
    let pid = std::fs::read_to_string(folder.path(PID)).ok()?.parse().ok();
    pid.filter(|pid| *pid > 1).and_then(Pid::from_raw)
}
