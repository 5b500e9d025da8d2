//! One clone of the demo. It has a process of its own, because WHP runs one VM in each.
//!
//! The process prints [`WRITTEN`] once its guest has written a pattern of its own, and waits for its
//! stdin to close. It then checks that pattern, and prints its row of the demo's table.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ramet_bare::whp::lazy::{Cost, Options, Registration};
use ramet_bare::{BareVm, Snapshot};
use ramet_probe::{Probe, expected_digest, page_at};

use super::guest::{self, OWN_PAGES, SEED};
use crate::output::{self, size};

pub const COMMAND: &str = "demo-clone";
pub const WRITTEN: &str = "written";
pub const COLUMNS: &str = "MEMORY\tFIRST INSTRUCTION\tREGISTERED BEFORE RESUME\t\
                           REGISTERED AFTER\tFIRST TOUCHES\tWORK DONE\tTEARDOWN";

#[derive(clap::Args)]
pub struct DemoClone {
    snapshot: PathBuf,
    registration: Registration,
    memory: u64,
    /// The seed of its own pattern.
    seed: u64,
}

impl DemoClone {
    pub fn run(self) -> Result<()> {
        let options = Options { registration: self.registration, ..Options::default() };
        let whp = ramet_bare::system_hypervisor()?.with_options(options);
        let snapshot = Snapshot::open(&self.snapshot)?;
        let layout = snapshot.layout();
        let work = guest::work(layout);
        let expected = expected_digest(work, SEED);

        let started = Instant::now();
        let mut probe = Probe::new(BareVm::restore(&whp, &snapshot, Some(self.memory))?);
        probe.stream().machine.resume();
        let first_instruction = started.elapsed();
        ensure!(probe.work(work)? == expected, "the clone's memory is not the snapshot's");
        let work_done = started.elapsed();
        let report = probe.stream().machine.vm().registration();
        ensure!(report.registration == self.registration, "the clone got {report:?}");

        let mut shared = vec![(guest::spare_pages(layout), SEED)];
        if self.memory > layout.bytes() {
            let added = layout.growth_steps().next().and_then(|step| page_at(step.start));
            let first = added.context("the added memory is out of the guest's reach")?;
            shared.push((first..first + OWN_PAGES, 0));
        }
        for (pages, pristine) in &shared {
            let wrong = probe.check(pages.clone(), *pristine)?;
            ensure!(wrong == 0, "the clone started with {wrong} pages that another had written");
            probe.fill(pages.clone(), self.seed)?;
        }
        output::line(WRITTEN)?;
        io::stdin().read_to_end(&mut Vec::new())?;
        for (pages, _) in shared {
            let wrong = probe.check(pages, self.seed)?;
            ensure!(wrong == 0, "{wrong} pages that the clone wrote have changed since");
        }

        let ending = Instant::now();
        drop(probe);
        let teardown = ending.elapsed();
        let Cost { count: touches, time: touching, .. } = report.first_touches;
        output::line(format_args!(
            "{}\t{first_instruction:.1?}\t{}\t{}\t{touches} in {touching:.1?}\t{work_done:.1?}\t\
             {teardown:.1?}",
            size(self.memory),
            registered(report.before_resume),
            registered(report.deferred),
        ))
    }
}

fn registered(Cost { count, bytes, time }: Cost) -> String {
    let calls = if count == 1 { "call" } else { "calls" };
    format!("{count} {calls}, {}, {time:.1?}", size(bytes))
}
