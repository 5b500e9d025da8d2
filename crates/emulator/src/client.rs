//! The caller's side: reaches the supervisor, and starts one if there is none.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use ramet_protocol::service::{Outcome, Service};
use ramet_protocol::{printable, wire};
use rustix::process::Signal;

use crate::config::Config;
use crate::error::{Error, HostFailure, Result, cannot};
use crate::first_release;
use crate::folder::Folder;
use crate::handshake::{Answer, Build, Hello, Status};
use crate::launch::launch;
use crate::timeouts::{BOOT_TIMEOUT, SHUTDOWN_TIMEOUT};
use crate::version::Version;

const MARGIN: Duration = Duration::from_secs(10);
/// After this, a supervisor that was asked to stop is killed.
const STOP_TIMEOUT: Duration = SHUTDOWN_TIMEOUT.saturating_add(MARGIN);
/// Enough for one host to end and the next to start.
const CONNECT_TIMEOUT: Duration = STOP_TIMEOUT.saturating_add(BOOT_TIMEOUT);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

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
        let stream = self.open_stream()?;
        match send_request(&stream, service) {
            Ok(Ok(())) => Ok(stream),
            Ok(Err(why)) => Err(Error::Refused(printable(&why))),
            Err(error) => Err(self.folder().failure(HostFailure::ConnectionLost(error))),
        }
    }

    /// None if the host is not running.
    pub fn status(&self) -> Result<Option<Status>> {
        Self::status_in(&self.config.folder)
    }

    /// Shuts down the host's VMs, and then the host. Returns whether it was running.
    pub fn stop(&self) -> Result<bool> {
        Self::stop_in(&self.config.folder)
    }

    /// [`Self::status`], for a caller that has no guest kernel and should not download one.
    pub fn status_in(folder: &Path) -> Result<Option<Status>> {
        let folder = Folder(folder);
        let Some(stream) = folder.connect()? else { return Ok(None) };
        match handshake(folder, &stream, &Hello::Status)? {
            Some(Answer::Status(status)) => Ok(Some(status)),
            _ => Ok(None),
        }
    }

    /// [`Self::stop`], for a caller that has no guest kernel and should not download one.
    pub fn stop_in(folder: &Path) -> Result<bool> {
        let folder = Folder(folder);
        if let Some(stream) = folder.connect()? {
            // A host that does not answer must still be ended.
            _ = first_release::stop_vms(folder, stream);
        }
        let kill_at = Instant::now() + STOP_TIMEOUT;
        let mut supervisor = None;
        let mut has_asked = false;
        let mut was_running = false;
        while folder.0.exists() && folder.try_lock()?.is_none() {
            was_running = true;
            let current = folder.supervisor_pid();
            supervisor = supervisor.or(current);
            // Another caller has already started the next host, which is theirs to keep.
            if current != supervisor {
                break;
            }
            if !has_asked && let Some(stream) = folder.connect()? {
                has_asked = wire::send(stream, &Hello::Stop).is_ok();
            }
            if Instant::now() > kill_at + MARGIN {
                return Err(folder.failure(HostFailure::DoesNotEnd));
            }
            if Instant::now() > kill_at
                && let Some(pid) = supervisor
            {
                _ = rustix::process::kill_process(pid, Signal::KILL);
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        Ok(was_running)
    }

    fn folder(&self) -> Folder<'_> {
        Folder(&self.config.folder)
    }

    /// A connection that the supervisor has counted as a stream, so it will not end the host now.
    fn open_stream(&self) -> Result<UnixStream> {
        let folder = self.folder();
        let binary = &self.config.ramet_binary;
        let build = Build::of(binary).map_err(cannot("read", binary))?;
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        while Instant::now() < deadline {
            if let Some(stream) = folder.connect()? {
                if let Some(stream) = request_admission(folder, stream, build)? {
                    return Ok(stream);
                }
            } else {
                folder.create()?;
                if let Some(log) = folder.try_lock()? {
                    let stream = launch(&self.config, build, log)?;
                    let admitted = request_admission(folder, stream, build)?;
                    return admitted.ok_or_else(|| folder.failure(HostFailure::DidNotStart));
                }
            }
            // A host is ending, or another caller is starting one.
            std::thread::sleep(RETRY_INTERVAL);
        }
        Err(folder.failure(HostFailure::Unresponsive))
    }
}

fn send_request(stream: &UnixStream, service: &Service) -> io::Result<Outcome> {
    wire::send(stream, service)?;
    let outcome = match service {
        Service::Inetd { .. } | Service::Tcp { .. } => wire::receive(stream)?,
        _ => Ok(()),
    };
    stream.set_read_timeout(None)?;
    Ok(outcome)
}

/// None if the supervisor is ending.
fn request_admission(
    folder: Folder,
    stream: UnixStream,
    build: Build,
) -> Result<Option<UnixStream>> {
    let version = match handshake(folder, &stream, &Hello::Stream(build, Version::CURRENT))? {
        Some(Answer::Version(version)) => version,
        Some(Answer::AdmittedByFirstRelease) => Version::FIRST,
        Some(Answer::OtherBuildInUse) => return Err(Error::OtherBuildInUse),
        Some(Answer::Status(_)) | None => return Ok(None),
    };
    version.check()?;
    Ok(Some(stream))
}

/// None if the supervisor hung up.
fn handshake(folder: Folder, stream: &UnixStream, hello: &Hello) -> Result<Option<Answer>> {
    let exchange = || {
        stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        wire::send(stream, hello)?;
        wire::receive(stream)
    };
    match exchange() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Err(folder.failure(HostFailure::Unresponsive))
        }
        answer => Ok(answer.ok()),
    }
}
