//! The calls that go to the agent of a Linux guest.

use std::os::unix::net::UnixStream;

use ramet_protocol::service::{Exec, Outcome, Service, TerminalSize};
use ramet_protocol::wire;

use crate::error::Context;
use crate::host::Target;
use crate::process::AGENT_PATIENCE;
use crate::{Error, Name, Process, Ramet, Result};

impl Ramet {
    /// Runs a command in a Linux guest.
    pub fn exec(&self, vm: &Name, command: Exec) -> Result<Process> {
        let timeout = command.timeout;
        Ok(Process::new(self.request(vm, &Service::Exec(Box::new(command)))?, timeout))
    }

    /// Sends a signal to a command's process group.
    pub fn signal(&self, vm: &Name, pid: u32, signal: i32) -> Result<()> {
        self.ask(vm, &Service::Signal { pid, signal }).map(drop)
    }

    /// Resizes a command's terminal.
    pub fn resize(&self, vm: &Name, pid: u32, size: TerminalSize) -> Result<()> {
        self.ask(vm, &Service::Resize { pid, size }).map(drop)
    }

    /// A raw stream to the agent that has carried `service`, for callers that bring their own I/O.
    /// What comes back is the guest's word: bound its size, and the wait for it.
    pub fn request(&self, vm: &Name, service: &Service) -> Result<UnixStream> {
        let stream = self.host().connect(vm.clone(), Target::Agent)?;
        let wait = |patience| stream.set_write_timeout(patience);
        let sent = wait(Some(AGENT_PATIENCE)).and_then(|()| wire::send(&stream, service));
        sent.and_then(|()| wait(None)).cannot(format_args!("reach the agent of {vm}"))?;
        Ok(stream)
    }

    /// For services whose first answer is an [`Outcome`].
    pub(crate) fn ask(&self, vm: &Name, service: &Service) -> Result<UnixStream> {
        let stream = self.request(vm, service)?;
        let wait = |patience| stream.set_read_timeout(patience);
        let outcome = wait(Some(AGENT_PATIENCE)).and_then(|()| wire::receive::<Outcome>(&stream));
        let outcome = outcome.and_then(|outcome| wait(None).map(|()| outcome));
        outcome
            .cannot(format_args!("hear from the agent of {vm}"))?
            .map_err(|why| Error::failed(ramet_protocol::printable(&why)))?;
        Ok(stream)
    }
}
