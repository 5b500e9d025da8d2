//! Clones and `ramet ls` while 20 guests burn CPU. The fence keeps CPU 0 for the control plane.

use anyhow::{Context, Result};

use crate::bench::contenders::{BASE, Contenders, Ramet};
use crate::bench::race::{Race, time};
use crate::bench::row::Line;
use crate::bench::workload::Question;

const BURNERS: usize = 20;

pub fn saturated(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(open) = &contenders.ramet else { return Ok(Vec::new()) };
    let last_cpu = std::thread::available_parallelism()?.get() - 1;
    let fenced = open.with("RAMET_CPU_FENCE", &format!("{}-{last_cpu}", last_cpu.min(1)));
    let eager = fenced.with("RAMET_ARM_AT_SPAWN", "true");
    let burners = (0..BURNERS).map(|_| fenced.clone_of(BASE)).collect::<Result<Vec<_>>>()?;
    burners.iter().try_for_each(|vm| anyhow::Ok(vm.console()?.probe.burn()?))?;

    let mut race = Race::default();
    for mode in ["mmap", "copy"] {
        // By its weight a new VM gets 1/21 of the core, so only the second quota binds.
        for (share, quota) in [("1/4 core", "25000"), ("1/100 core", "1000")] {
            for (when, ramet) in [("deferred", &fenced), ("armed at spawn", &eager)] {
                race.enter(&format!("{mode}, {share}, {when}"), move |_| {
                    time(|| {
                        let mut guest = ramet.attach(&[
                            "run",
                            BASE,
                            "--restore-mode",
                            mode,
                            "--cpu-quota-us",
                            quota,
                        ])?;
                        guest.ask(Question::PING).map(|()| guest)
                    })
                });
            }
        }
    }
    let mut lines = race.run(rounds)?;
    lines.extend(list(&fenced, "with the fence", rounds, last_cpu)?);
    // The next launch moves the fence, for the burners too.
    drop(open.clone_of(BASE)?);
    lines.extend(list(open, "with no fence", rounds, last_cpu)?);
    Ok(lines)
}

fn list(ramet: &Ramet, fence: &str, rounds: usize, last_cpu: usize) -> Result<Vec<Line>> {
    let cpus = [0, last_cpu];
    let before = cpus.map(ticks);
    let mut race = Race::default();
    race.enter(&format!("ls, {fence}"), |_| time(|| ramet.output(&["ls"])));
    let mut lines = race.run(5 * rounds)?;
    for (cpu, before) in cpus.into_iter().zip(before) {
        let ((idle, all), (idle_before, all_before)) = (ticks(cpu)?, before?);
        let busy = 100.0 * (1.0 - (idle - idle_before) / (all - all_before));
        lines.push(Line {
            label: format!("meanwhile, % of CPU {cpu} busy"),
            first: vec![],
            samples: vec![busy],
        });
    }
    Ok(lines)
}

/// A CPU's idle time, and all its time.
fn ticks(cpu: usize) -> Result<(f64, f64)> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let name = format!("cpu{cpu} ");
    let line = stat.lines().find_map(|line| line.strip_prefix(&name)).context("no such CPU")?;
    // The last two, guest time, are counted in the first two as well.
    let fields =
        line.split_whitespace().take(8).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    Ok((fields[3] + fields[4], fields.iter().sum()))
}
