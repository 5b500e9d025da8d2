//! How long a snapshot stops its guest.
//!
//! A peer's pause runs from the request to pause until the request to resume is answered. Ramet
//! pauses and resumes within one command, and reports the time itself.

use std::time::Duration;

use anyhow::{Context, Result};
use ramet_probe::Work;
use tempfile::tempdir_in;

use crate::bench::contenders::{BASE, Capture, Contenders, Ramet};
use crate::bench::race::time;
use crate::bench::row::Line;
use crate::bench::workload::Question;

const SNAPSHOT: &str = "paused";

pub fn first(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        race.enter("Ramet", |_| {
            ramet.boot()?.save(SNAPSHOT)?;
            take_pause(ramet)
        });
    }
    if let Some(firecracker) = &contenders.peers.firecracker {
        race.enter("Firecracker", |_| {
            let mut vm = firecracker.boot()?;
            let folder = tempdir_in(&contenders.scratch)?;
            time(|| vm.snapshot(Capture::Full, folder.path()))
        });
    }
    if let Some(cloud_hypervisor) = &contenders.peers.cloud_hypervisor {
        race.enter("Cloud Hypervisor", |_| {
            let mut vm = cloud_hypervisor.boot()?;
            let folder = tempdir_in(&contenders.scratch)?;
            time(|| vm.snapshot(folder.path()))
        });
    }
    race.run(rounds)
}

pub fn changed(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        race.enter("Ramet", |round| {
            let vm = ramet.clone_of(BASE)?;
            vm.console()?.ask(Question::work(round))?;
            vm.save(SNAPSHOT)?;
            take_pause(ramet)
        });
    }
    if let Some(firecracker) = &contenders.peers.firecracker {
        for (label, capture) in
            [("Firecracker, full", Capture::Full), ("Firecracker, diff", Capture::Diff)]
        {
            race.enter(label, move |round| {
                let mut vm = firecracker.clone_for(capture, Question::work(round))?;
                let folder = tempdir_in(&contenders.scratch)?;
                time(|| vm.snapshot(capture, folder.path()))
            });
        }
    }
    race.run(rounds)
}

fn take_pause(ramet: &Ramet) -> Result<Duration> {
    let pause = ramet.pause_of(SNAPSHOT)?;
    ramet.remove_snapshot(SNAPSHOT)?;
    Ok(pause)
}

/// A booted guest writes 2 MiB between forks.
pub fn forks(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        race.enter_many("Ramet", |_| {
            let source = ramet.boot()?;
            let mut samples = Vec::new();
            let mut console = source.console()?;
            for fork in 1..=20 {
                console.probe.work(Work { seed: fork, ..Work::default() })?;
                let pause = source.fork()?.inspect()?["timings_us"]["capture.pause"].as_f64();
                if matches!(fork, 1 | 2 | 20) {
                    samples.push((
                        format!("Ramet, fork {fork}"),
                        pause.context("no capture.pause")? / 1e3,
                    ));
                }
            }
            Ok(samples)
        });
    }
    race.run(rounds)
}
