//! A VM that lasts only as long as its owner.

use std::os::unix::net::UnixStream;

use ramet_vmm::machine::Stop;

use crate::{Name, Process, Ramet, Result, VmInfo};

/// Dropping it removes the VM. If this process is killed, the VM ends by itself.
#[derive(Debug)]
pub struct Throwaway {
    ramet: Ramet,
    name: Name,
    lifeline: Option<UnixStream>,
}

/// What [`Ramet::run`] started.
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
    pub(crate) fn new(ramet: &Ramet, name: Name, lifeline: UnixStream) -> Self {
        Self { ramet: ramet.clone(), name, lifeline: Some(lifeline) }
    }

    /// What other calls know the VM by.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Removes the VM, and returns why it had stopped, if it had.
    pub fn remove(mut self) -> Result<Option<Stop>> {
        self.discard()
    }

    fn discard(&mut self) -> Result<Option<Stop>> {
        let Some(_lifeline) = self.lifeline.take() else { return Ok(None) };
        self.ramet.host().discard(self.name.clone())
    }
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        // What is left after a failure, the next `ls` or `gc` removes.
        _ = self.discard();
    }
}
