//! The floor as a contender: this program, spawned again to make the bare ioctls.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;

use super::contender::{Contender, Mode};
use crate::bench::guest::Guest;
use crate::bench::workload::{FILL, MEMORY_MIB, Question};

pub struct Floor {
    binary: PathBuf,
    snapshot: PathBuf,
}

impl Floor {
    pub fn prepare(snapshot: PathBuf) -> Result<Self> {
        crate::floor::capture(&snapshot, MEMORY_MIB << 20, FILL)?;
        Ok(Self { binary: std::env::current_exe()?, snapshot })
    }
}

impl Contender for Floor {
    fn name(&self) -> &'static str {
        "floor (bare ioctls)"
    }

    fn supports(&self, mode: Mode) -> bool {
        mode == Mode::Mmap
    }

    fn memory_file(&self) -> Result<PathBuf> {
        Ok(self.snapshot.join("memory"))
    }

    fn clone_and_ask(&self, _: Mode, question: Question) -> Result<Guest> {
        let mut command = Command::new(&self.binary);
        let mut guest = Guest::on_pipes(command.arg("floor").arg(&self.snapshot), Signal::KILL)?;
        guest.ask(question)?;
        Ok(guest)
    }
}
