//! Real programs in Linux clones. A time runs to the line that says that the job's result was right.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::bench::contenders::{Contenders, Mode, Peers, Ramet, WARMED};
use crate::bench::jobs::JOBS;
use crate::bench::process::{bytes_read, page_faults, private_memory_kib};
use crate::bench::race::{Race, millis, time};
use crate::bench::row::Line;
use crate::bench::workload::Question;

/// Ramet is given only the image. The peers restore a guest that has booted.
pub fn from_image(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let (Some(jobs), Some(ramet)) = (&contenders.jobs, &contenders.ramet) else {
        return Ok(Vec::new());
    };
    let mut lines = Vec::new();
    for job in JOBS {
        // The race's own first round is then the second clone, which preloads what this one read.
        let first = run(ramet, &jobs.image, job, "Ramet's first clone")?;
        let only_round = |(label, sample)| Line { label, first: vec![sample], samples: vec![] };
        lines.extend(first.into_iter().map(only_round));
        lines.extend(race(ramet, &jobs.image, &jobs.booted, job).run(rounds)?);
    }
    Ok(lines)
}

/// Every snapshot is of a guest that has run each job once.
pub fn warmed(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let (Some(jobs), Some(ramet)) = (&contenders.jobs, &contenders.ramet) else {
        return Ok(Vec::new());
    };
    let mut lines = Vec::new();
    for job in JOBS {
        let vm = ramet.clone_of(WARMED)?;
        ramet.forget_hints(WARMED)?;
        let mut race = race(ramet, WARMED, &jobs.warmed, job);
        race.enter(&format!("{job}: Ramet, by a rewind"), |_| {
            time(|| {
                vm.restore_by_api(WARMED)?;
                vm.run_job(job)
            })
        });
        lines.extend(race.run(rounds)?);
    }
    Ok(lines)
}

fn race<'a>(ramet: &'a Ramet, source: &'a str, peers: &'a Peers, job: &'static str) -> Race<'a> {
    let mut race = Race::default();
    race.enter_many("Ramet", move |_| run(ramet, source, job, "Ramet"));
    for peer in peers.iter() {
        race.enter_many(peer.name(), move |_| {
            let start = Instant::now();
            let guest = peer.clone_and_ask(Mode::Mmap, Question::job(job))?;
            figures(job, peer.name(), millis(start.elapsed()), guest.process.child.id())
        });
    }
    race
}

fn run(ramet: &Ramet, source: &str, job: &str, label: &str) -> Result<Vec<(String, f64)>> {
    // The shell then waits, so that the VMM is still there to be weighed.
    let script = format!("/jobs/run {job} </dev/null; read -r _");
    let start = Instant::now();
    let mut guest = ramet.attach(&["run", "-i", source, "--", "sh", "-c", &script])?;
    guest.expect(Question::PING)?;
    let time = millis(start.elapsed());
    let vm = ramet.api.list()?.into_iter().find(|vm| vm.name.as_str().starts_with("run-"));
    figures(job, label, time, vm.and_then(|vm| vm.pid).context("the clone has ended")?)
}

/// The counts carry over to hardware, where emulated times do not.
fn figures(job: &str, label: &str, time: f64, pid: u32) -> Result<Vec<(String, f64)>> {
    Ok(vec![
        (format!("{job}: {label}"), time),
        (format!("{job}: {label}, private MiB"), private_memory_kib(pid)? / 1024.0),
        (format!("{job}: {label}, MiB read"), bytes_read(pid)? / f64::from(1 << 20)),
        (format!("{job}: {label}, the VMM's page faults"), page_faults(pid)?),
    ])
}
