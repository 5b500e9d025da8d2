//! The agent of a Linux guest, as the host asks things of it.

use std::os::unix::net::UnixStream;

use ramet_core::{Context, Error, Name, Result};
use ramet_node::{Endpoint, Host};
use ramet_protocol::service::{Exec, Outcome, Service};
use ramet_protocol::wire;
use serde::Serialize;

use crate::process::{AGENT_TIMEOUT, Process};

#[derive(Clone, Copy)]
pub struct Agent<'a> {
    pub host: &'a dyn Host,
    pub vm: &'a Name,
}

impl Agent<'_> {
    pub fn exec(self, command: Exec) -> Result<Process> {
        let timeout = command.timeout;
        Ok(Process::new(self.request(&Service::Exec(Box::new(command)))?, timeout))
    }

    /// Opens a stream, and sends `service` on it.
    pub fn request(self, service: &Service) -> Result<UnixStream> {
        let stream = self.host.connect(self.vm, Endpoint::Agent)?;
        send_request(&stream, service).cannot(format_args!("reach the agent of {}", self.vm))?;
        Ok(stream)
    }

    /// For services whose first answer is an [`Outcome`].
    pub fn ask(self, service: &Service) -> Result<UnixStream> {
        let stream = self.request(service)?;
        let receive = || {
            stream.set_read_timeout(Some(AGENT_TIMEOUT))?;
            let outcome = wire::receive::<Outcome>(&stream)?;
            stream.set_read_timeout(None).map(|()| outcome)
        };
        let outcome = receive().cannot(format_args!("hear from the agent of {}", self.vm))?;
        outcome.map_err(|why| Error::failed(ramet_protocol::printable(&why)))?;
        Ok(stream)
    }
}

pub fn send_request(stream: &UnixStream, request: &impl Serialize) -> std::io::Result<()> {
    stream.set_write_timeout(Some(AGENT_TIMEOUT))?;
    wire::send(stream, request)?;
    stream.set_write_timeout(None)
}
