//! The parts that clone `probe`, on this machine's KVM.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ramet_manager::{Clones, Exec, Name, Session};
use ramet_probe::Probe;

use super::home::{Home, cgroups_of};
use super::leaks::Inventory;
use crate::bench::{millis, percentile};

const WORKERS: u64 = 4;
/// The most that a crowd may slow a clone by.
const SLOWDOWN: f64 = 1.5;

/// Makes snapshot `base`, and returns the folder of the home's cgroups.
fn prepare(home: &Home) -> Result<(Name, PathBuf)> {
    let base = "base".parse()?;
    let kernel = home.folder.path().join("probe.elf");
    std::fs::write(&kernel, ramet_probe::IMAGE)?;
    crate::bench::process::output(home.command("boot base --bare --kernel").arg(kernel))?;
    Probe::new(home.api.console(&base)?).fill(0..65536, 1)?;
    home.api.save(&base, &base, false)?;
    let cgroups = cgroups_of(&home.api.inspect(&base)?)?;
    home.api.remove(&base, true)?;
    Ok((base, cgroups))
}

/// Shows that a clone has the snapshot's page, and no other clone's write.
fn examine(mut probe: Probe<std::os::unix::net::UnixStream>) -> Result<()> {
    ensure!(probe.peek(7)? == Some(1), "a clone has the wrong memory");
    Ok(probe.poke(7, 2)?)
}

pub fn cycles(home: &Home, count: u64) -> Result<()> {
    let (base, cgroups) = prepare(home)?;
    let before = Inventory::take(home, &cgroups)?;
    let api = &home.api;
    // The command line forks its VMMs, and the Rust API does not.
    let cycle = |index: u64| {
        if index.is_multiple_of(3) {
            let run = api.run(&base, Default::default(), Exec::default(), false)?;
            let Session::Console(console) = run.session else { anyhow::bail!("probe is bare") };
            examine(Probe::new(console))?;
            return Ok(run.vm.remove().map(drop)?);
        }
        let name = home.ramet("clone base")?.trim().parse()?;
        examine(Probe::new(api.console(&name)?))?;
        match index % 3 {
            1 => Ok(api.remove(&name, true)?),
            _ => home.ramet(&format!("rm -f {name}")).map(drop),
        }
    };
    let started = Instant::now();
    std::thread::scope(|scope| {
        let share =
            |worker| (0..count).filter(|index| index % WORKERS == worker).try_for_each(cycle);
        let workers: Vec<_> =
            (0..WORKERS).map(|worker| scope.spawn(move || share(worker))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
    })?;
    let took = started.elapsed();
    before.expect_again(home, &cgroups)?;
    println!("cycles: {count} clones made, checked and removed in {took:.0?}; nothing leaked");
    Ok(())
}

pub fn crowd(home: &Home, size: u32) -> Result<()> {
    let (base, cgroups) = prepare(home)?;
    let before = Inventory::take(home, &cgroups)?;
    let api = &home.api;
    let time_among = |live: u32| {
        let missing = live - u32::try_from(api.list()?.len())?;
        api.clone_snapshot(&base, Clones::Count(missing), Default::default())?;
        // A clone reviews its hint after two seconds, and the crowd is to be idle.
        std::thread::sleep(std::time::Duration::from_secs(4));
        let one = |_| {
            let started = Instant::now();
            home.ramet("clone base --name timed")?;
            let took = millis(started.elapsed());
            home.ramet("rm -f timed").map(|_| took)
        };
        percentile(&(0..200).map(one).collect::<Result<Vec<_>>>()?, 50).context("no samples")
    };
    let few = time_among(10)?;
    let many = time_among(size)?;
    for vm in api.list()? {
        examine(Probe::new(api.console(&vm.name)?))?;
        api.remove(&vm.name, true)?;
    }
    before.expect_again(home, &cgroups)?;
    println!(
        "crowd: a clone takes {few:.2} ms among 10, and {many:.2} ms among {size}; nothing leaked"
    );
    ensure!(many <= SLOWDOWN * few, "that is over {SLOWDOWN} times as long");
    Ok(())
}
