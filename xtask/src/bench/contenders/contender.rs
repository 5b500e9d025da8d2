//! What the benchmark asks of each program under test.

use std::path::PathBuf;

use anyhow::Result;

use crate::bench::guest::Guest;
use crate::bench::workload::Question;

/// How a clone gets its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Mmap,
    Copy,
    OnDemand,
}

pub trait Contender: Sync {
    fn name(&self) -> &'static str;

    fn supports(&self, mode: Mode) -> bool;

    /// The file that holds the warmed guest's memory.
    fn memory_file(&self) -> Result<PathBuf>;

    /// Spawns a clone of the warmed guest, and waits for its answer to a first question.
    fn clone_and_ask(&self, mode: Mode, question: Question) -> Result<Guest>;
}
