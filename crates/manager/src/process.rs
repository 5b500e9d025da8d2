//! A command that runs in a guest.

use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ramet_core::{Context, Error, Result};
use ramet_protocol::service::{Event, Exit};
use ramet_protocol::wire;

/// A hostile or dead agent may never start a command, or never time it out.
pub(crate) const AGENT_TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it, and every [`Stdin`] of it, kills the command.
#[derive(Debug)]
pub struct Process {
    events: BufReader<UnixStream>,
    pid: Option<u32>,
    /// How much longer we will wait for the guest. Time that the caller takes does not count.
    time_left: Option<Duration>,
}

/// All that a command did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "as in `std::process::Output`")]
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub exit: Exit,
}

/// A command's input. Dropping it ends the input.
#[derive(Debug)]
pub struct Stdin(UnixStream);

impl Process {
    /// `stream` has carried the request.
    pub(crate) fn new(stream: UnixStream, timeout: Option<Duration>) -> Self {
        let time_left = timeout.map(|timeout| timeout.saturating_add(AGENT_TIMEOUT));
        Self { events: BufReader::new(stream), pid: None, time_left }
    }

    /// The command's input. Write to it from another thread than the one that reads events.
    pub fn stdin(&self) -> Result<Stdin> {
        self.events.get_ref().try_clone().map(Stdin).cannot("keep a socket")
    }

    /// Waits for what the command does next. [`Event::Ended`] is the last, and for a detached
    /// command [`Event::Started`].
    pub fn next_event(&mut self) -> Result<Event> {
        let timeout = if self.pid.is_some() { self.time_left } else { Some(AGENT_TIMEOUT) };
        let started = Instant::now();
        // A time-out of zero is refused, which is just what running out of time should be.
        let timed = self.events.get_ref().set_read_timeout(timeout);
        let event = timed.and_then(|()| wire::receive(&mut self.events));
        self.time_left = self.time_left.map(|left| left.saturating_sub(started.elapsed()));
        if let Ok(Event::Started { pid }) = event {
            self.pid = Some(pid);
        }
        event.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::InvalidInput => {
                Error::failed("the guest's agent does not answer")
            }
            io::ErrorKind::InvalidData => {
                Error::failed(format_args!("the guest's agent sent {error}"))
            }
            _ => Error::failed("the VM stopped, or was restored, before the command ended"),
        })
    }

    /// Ends the input, and collects all output.
    pub fn output(mut self) -> Result<Output> {
        drop(self.stdin()?);
        self.collect()
    }

    /// Collects all output, up to 256 MiB.
    pub fn collect(&mut self) -> Result<Output> {
        const MOST: usize = 256 << 20;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while stdout.len() + stderr.len() <= MOST {
            match self.next_event()? {
                Event::Started { .. } => {}
                Event::Stdout(bytes) => stdout.extend(bytes),
                Event::Stderr(bytes) => stderr.extend(bytes),
                Event::Ended(exit) => return Ok(Output { stdout, stderr, exit }),
            }
        }
        Err(Error::failed("the command wrote over 256 MiB; read its events instead"))
    }
}

impl Output {
    /// The output of a command that succeeded, or else an error with what it said.
    pub fn success(self) -> Result<Vec<u8>> {
        if self.exit == Exit::Code(0) {
            return Ok(self.stdout);
        }
        let said = ramet_protocol::printable(String::from_utf8_lossy(&self.stderr).trim());
        let why = self.exit.message().unwrap_or(said);
        Err(Error::failed(format_args!(
            "the command ended with status {}: {why}",
            self.exit.code()
        )))
    }
}

impl Write for Stdin {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Stdin {
    fn drop(&mut self) {
        _ = self.0.shutdown(Shutdown::Write);
    }
}
