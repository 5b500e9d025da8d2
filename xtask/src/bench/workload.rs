//! The guest that every contender snapshots, and what its clones are asked to do.

use std::fmt;
use std::io::{Read, Write};

use anyhow::{Result, ensure};
use ramet_probe::{Command, Pages, Probe, Work, expected_digest};

pub const MEMORY_MIB: usize = 512;

const SEED: u64 = 1;

/// Fills 256 MiB before the snapshot.
pub const FILL: Command = Command::Fill(Pages { first: 0, count: 65536 }, SEED);

/// A request with its right answer, so that a wrong restore cannot post a time.
#[derive(Clone, Copy)]
pub struct Question {
    request: Request,
    answer: Option<u64>,
}

#[derive(Clone, Copy)]
enum Request {
    Probe(Command),
    /// The name of a real program.
    Job(&'static str),
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Probe(command) => command.fmt(f),
            Self::Job(name) => f.write_str(name),
        }
    }
}

impl Question {
    pub const PING: Self = Self::new(Command::Ping, None);
    /// Fills 32 MiB that the snapshot never used.
    pub const FRESH: Self =
        Self::new(Command::Fill(Pages { first: 81920, count: 8192 }, SEED), None);

    pub const fn new(command: Command, answer: Option<u64>) -> Self {
        Self { request: Request::Probe(command), answer }
    }

    pub fn job(name: &'static str) -> Self {
        Self { request: Request::Job(name), answer: None }
    }

    /// Reads 2,048 pages of an untouched clone and writes 512 of them. No two rounds have more
    /// than about 80% of their pages in common, so nothing can learn them all.
    pub fn work(round: usize) -> Self {
        Self::of(Work { variant: round as u64, ..Work::default() })
    }

    pub fn of(work: Work) -> Self {
        Self::new(Command::Work(work), Some(expected_digest(work, SEED)))
    }

    /// In one write, so that the guest gets one interrupt.
    pub fn send(self, console: &mut Probe<impl Read + Write>) -> Result<()> {
        Ok(console.stream().write_all(format!("{}\n", self.request).as_bytes())?)
    }

    pub fn check(self, answer: &[u64]) -> Result<()> {
        let right = self.answer.as_slice();
        ensure!(answer == right, "`{}` got {answer:?} instead of {right:?}", self.request);
        Ok(())
    }
}
