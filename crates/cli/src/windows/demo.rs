//! `ramet demo` on Windows: clones of a test guest, with eager and with lazy registration.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use ramet_bare::Snapshot;
use ramet_bare::whp::lazy::Registration;

use super::clone::{self, COLUMNS, WRITTEN};
use super::guest::{self, SEED};
use crate::output::{self, size};

#[derive(clap::Args)]
pub struct Demo {
    /// The guest's memory
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = crate::size::size)]
    memory: u64,
    /// When a clone's memory is registered with the hypervisor: all before it runs (eager), or as
    /// it is touched (lazy). Without this, the demo shows both
    #[arg(long, value_name = "lazy|eager")]
    registration: Option<Registration>,
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let whp = ramet_bare::system_hypervisor()?;
        let folder = tempfile::tempdir()?;
        let snapshot = guest::boot_and_save(&whp, self.memory, &folder.path().join("snapshot"))?;
        output::line(format_args!(
            "1. Booted Ramet's test guest with {}, warmed it, and saved a snapshot.",
            size(self.memory)
        ))?;

        let both = vec![Registration::Eager, Registration::Lazy];
        let mut rows = Vec::new();
        for registration in self.registration.map_or(both, |chosen| vec![chosen]) {
            let clones = run_clones(&snapshot, registration)?;
            rows.extend(clones.into_iter().map(|row| format!("   {registration}\t{row}")));
        }
        output::line("2. Ran three clones side by side, two of them with added memory:")?;
        output::table(&format!("   REGISTRATION\t{COLUMNS}"), rows)?;

        Snapshot::open(snapshot.folder())?;
        output::line(
            "3. Each started from the snapshot's memory, and wrote to the same pages as the others.\n\
             None sees another's writes, and the snapshot is unchanged.",
        )
    }
}

/// Each starts once those before it have written, and all end together. Returns their rows.
pub fn run_clones(snapshot: &Snapshot, registration: Registration) -> Result<Vec<String>> {
    let layout = snapshot.layout();
    let mut clones = Vec::new();
    for (seed, memory) in (SEED + 1..).zip([layout.bytes(), layout.capacity, layout.capacity]) {
        let mut clone = CloneProcess::start(snapshot, registration, memory, seed)?;
        ensure!(clone.next_line()? == WRITTEN, "a clone's process did not answer as it should");
        clones.push(clone);
    }
    clones.into_iter().map(CloneProcess::finish).collect()
}

struct CloneProcess {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl CloneProcess {
    fn start(snapshot: &Snapshot, mode: Registration, memory: u64, seed: u64) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(clone::COMMAND).arg(snapshot.folder());
        command.args([mode.to_string(), memory.to_string(), seed.to_string()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self { stdout: BufReader::new(child.stdout.take().expect("it is piped")), child })
    }

    /// A process that fails has said why on the stderr that we share.
    fn next_line(&mut self) -> Result<String> {
        Ok((&mut self.stdout).lines().next().context("a clone failed")??)
    }

    fn finish(mut self) -> Result<String> {
        drop(self.child.stdin.take());
        self.next_line()
    }
}

impl Drop for CloneProcess {
    /// Waiting closes its stdin first. Until it has ended, Windows keeps the files that it maps.
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}
