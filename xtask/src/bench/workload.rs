//! The guest that every contender snapshots, and what its clones are asked to do.

use anyhow::{Result, ensure};
use ramet_probe::{Command, Pages, Work, expected_digest};

pub const MEMORY_MIB: usize = 512;

const SEED: u64 = 1;

/// Fills 256 MiB before the snapshot.
pub const FILL: Command = Command::Fill(Pages { first: 0, count: 65536 }, SEED);

/// A command with its right answer, so that a wrong restore cannot post a time.
#[derive(Clone, Copy)]
pub struct Question {
    pub command: Command,
    pub answer: Option<u64>,
}

impl Question {
    pub const PING: Self = Self { command: Command::Ping, answer: None };

    /// Reads 2,048 pages of an untouched clone and writes 512 of them. No two rounds have more
    /// than about 80% of their pages in common, so nothing can learn them all.
    pub fn work(round: usize) -> Self {
        Self::of(Work { variant: round as u64, ..Work::default() })
    }

    pub fn of(work: Work) -> Self {
        Self { command: Command::Work(work), answer: Some(expected_digest(work, SEED)) }
    }

    pub fn check(self, answer: &[u64]) -> Result<()> {
        let right = self.answer.as_slice();
        ensure!(answer == right, "`{}` got {answer:?} instead of {right:?}", self.command);
        Ok(())
    }
}
