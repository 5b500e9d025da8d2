//! A VM that lasts only as long as its owner.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ramet_core::{Name, Result};
use ramet_node::{Ending, Host, Teardown, VmInfo};
use ramet_vmm::machine::Stop;

use crate::process::Process;

/// Dropping it removes the VM. If this process is killed, the VM ends by itself.
#[derive(Debug)]
pub struct Throwaway {
    host: Arc<dyn Host>,
    name: Name,
    lifeline: Option<UnixStream>,
}

/// What [`Ramet::run`](crate::Ramet::run) started.
#[derive(Debug)]
pub struct Run {
    /// Keeps the VM alive.
    pub vm: Throwaway,
    /// The VM as it started.
    pub info: VmInfo,
    /// What the caller is joined to.
    pub session: Session,
}

/// The first stream of a throwaway VM.
#[derive(Debug)]
pub enum Session {
    /// The command in a Linux guest.
    Process(Process),
    /// COM1 of a bare guest.
    Console(UnixStream),
}

impl Throwaway {
    pub(crate) fn new(host: Arc<dyn Host>, name: Name, lifeline: UnixStream) -> Self {
        Self { host, name, lifeline: Some(lifeline) }
    }

    /// What other calls know the VM by.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Removes the VM, and returns why it had stopped, if it had.
    pub fn remove(mut self) -> Result<Option<Stop>> {
        Ok(self.discard(Teardown::Wait)?.stop)
    }

    /// Removes the VM without waiting for its process to end, and says how it ended.
    pub fn remove_in_background(mut self) -> Result<Ending> {
        self.discard(Teardown::Background)
    }

    fn discard(&mut self, teardown: Teardown) -> Result<Ending> {
        let Some(_lifeline) = self.lifeline.take() else { return Ok(Ending::default()) };
        self.host.discard(&self.name, teardown)
    }
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        // What is left after a failure, the next `ls` or `gc` removes.
        _ = self.discard(Teardown::Wait);
    }
}
