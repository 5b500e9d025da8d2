//! Ramet alone, on inputs that nothing was tuned to.

use std::fs::File;

use anyhow::{Context, Result};
use ramet_manager::{Clones, Name};
use ramet_probe::{Command, Pages, Work};
use rustix::fs::{Advice, fadvise};

use crate::bench::contenders::{BASE, Contenders, Mode, Ramet};
use crate::bench::race::{Race, millis, time};
use crate::bench::row::Line;
use crate::bench::workload::Question;

/// A snapshot of this shape with its first `filled` pages filled.
fn make(ramet: &Ramet, name: &str, cpus: &str, memory: &str, filled: u64) -> Result<()> {
    let vm = ramet.boot_with(cpus, memory)?;
    vm.console()?.probe.fill(0..filled, 1)?;
    vm.save(name)
}

pub fn shapes(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &contenders.ramet else { return Ok(Vec::new()) };
    let mut race = Race::default();
    for (cpus, memory) in [("1", "128M"), ("1", "2G"), ("1", "16G"), ("4", "2G"), ("8", "2G")] {
        let name = format!("{memory}-{cpus}");
        make(ramet, &name, cpus, memory, 16384)?;
        race.enter(&format!("{memory}, vCPUs: {cpus}"), move |_| {
            time(|| ramet.run(&name, Mode::Mmap, Question::PING))
        });
    }
    race.run(rounds)
}

pub fn interfaces(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &contenders.ramet else { return Ok(Vec::new()) };
    let mut race = contenders.race()?;
    let ping = Question::PING;
    race.enter("run, command line", |_| time(|| ramet.run(BASE, Mode::Mmap, ping)));
    race.enter("run, Rust API", |_| time(|| ramet.run_by_api(BASE, ping)));
    race.enter("fork with 2 MiB changed, Rust API", |round| {
        let source = ramet.clone_of(BASE)?;
        source.console()?.ask(Question::work(round))?;
        time(|| source.fork_by_api(ping))
    });
    race.run(rounds)
}

/// Peers take part here, since the patterns are the guest's own.
pub fn patterns(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let work = |reads, writes| Question::of(Work { reads, writes, ..Work::default() });
    let in_order = Pages { first: 0, count: 16384 };
    let mut lines = Vec::new();
    for (pattern, question) in [
        ("64 scattered pages", work(64, 16)),
        ("20,000 scattered pages", work(20_000, 5000)),
        ("64 MiB read in order", Question::new(Command::Check(in_order, 1), Some(0))),
        ("64 MiB written in order", Question::new(Command::Fill(in_order, 2), None)),
    ] {
        let mut race = contenders.race()?;
        for contender in contenders.supporting(Mode::Mmap) {
            race.enter(&format!("{pattern}: {}", contender.name()), move |_| {
                time(|| contender.clone_and_ask(Mode::Mmap, question))
            });
        }
        lines.extend(race.run(rounds)?);
    }
    Ok(lines)
}

pub fn cold(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    for contender in contenders.supporting(Mode::Mmap) {
        race.enter(contender.name(), move |round| {
            let memory = contender.memory_file()?;
            fadvise(File::open(&memory)?, 0, None, Advice::DontNeed)?;
            time(|| contender.clone_and_ask(Mode::Mmap, Question::work(round)))
        });
    }
    let lines = race.run(rounds)?;
    // Later rows are of a warm cache.
    for contender in contenders.supporting(Mode::Mmap) {
        std::io::copy(&mut File::open(contender.memory_file()?)?, &mut std::io::sink())?;
    }
    Ok(lines)
}

pub fn commands(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &contenders.ramet else { return Ok(Vec::new()) };
    let archive = contenders.scratch.join("archive");
    let archive = archive.to_str().context("the scratch folder's name is not UTF-8")?;
    let mut race = Race::default();
    for (size, memory, filled) in [("64 MiB", "512M", 16384), ("640 MiB", "5G", 163_840)] {
        race.enter_many(size, move |_| {
            let vm = ramet.boot_with("1", memory)?;
            vm.console()?.probe.fill(0..filled, 1)?;
            let commands: [&[&str]; 11] = [
                &["snapshot", "save", &vm.name, "one"],
                &["snapshot", "verify", "one"],
                &["snapshot", "export", "one", archive],
                &["snapshot", "import", "two", archive],
                &["pause", &vm.name],
                &["hibernate", &vm.name],
                &["resume", &vm.name],
                &["restore", &vm.name, "two"],
                &["inspect", &vm.name],
                &["stop", &vm.name],
                &["snapshot", "rm", "one", "two"],
            ];
            commands.iter().map(|command| timed(ramet, size, command)).collect()
        });
    }
    race.run(rounds)
}

pub fn store(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &contenders.ramet else { return Ok(Vec::new()) };
    let api = &ramet.api;
    let base = BASE.parse()?;
    let mut lines = Vec::new();
    let mut names = Vec::<Name>::new();
    let mut measure = || {
        for count in [10, 1000] {
            let more = Clones::Count((count - names.len()).try_into()?);
            for vm in api.clone_snapshot(&base, more, Default::default())? {
                let name = names.push_mut(vm.name);
                api.save(name, name, false)?;
            }
            let size = format!("{count} VMs and snapshots");
            let mut race = Race::default();
            race.enter_many("Ramet", |_| {
                let commands: [&[&str]; 5] = [
                    &["clone", BASE, "--name", "one"],
                    &["rm", "-f", "one"],
                    &["ls"],
                    &["snapshot", "ls"],
                    &["gc"],
                ];
                commands.iter().map(|command| timed(ramet, &size, command)).collect()
            });
            lines.extend(race.run(rounds)?);
        }
        anyhow::Ok(())
    };
    let measured = measure();
    for name in &names {
        api.remove(name, true).and_then(|()| api.remove_snapshot(name))?;
    }
    measured.map(|()| lines)
}

fn timed(ramet: &Ramet, size: &str, command: &[&str]) -> Result<(String, f64)> {
    let words = if command[0] == "snapshot" { 2 } else { 1 };
    Ok((format!("{}, {size}", command[..words].join(" ")), millis(time(|| ramet.output(command))?)))
}
