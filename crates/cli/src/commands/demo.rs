//! `ramet demo`: the whole idea in one go, checked as it goes.

use std::time::Instant;

use anyhow::{Result, ensure};
use ramet_manager::{Clones, Config, Exec, Guest, HostKind, Name, Ramet, VmInfo};

use crate::output::{self, micros, size};

const CLONES: u32 = 16;
const WARM_UP: &str = "dd if=/dev/urandom of=/dev/shm/model bs=1M count=16 2>/dev/null \
    && head -c 16 /dev/urandom | md5sum | cut -c1-8 | tee /state";
const SCRIBBLE: &str = "hostname >> /mine; hostname >> /dev/shm/mine";
const REPORT: &str = "echo $(cat /state /mine /dev/shm/mine) $(stat -c %s /dev/shm/model)";

/// Removes what the demo made, however it ends.
struct Cleanup<'a> {
    ramet: &'a Ramet,
    vms: Vec<Name>,
    snapshot: Name,
}

impl Drop for Cleanup<'_> {
    fn drop(&mut self) {
        let _step = self.ramet.progress().step("tidying up");
        for vm in &self.vms {
            _ = self.ramet.remove(vm, true);
        }
        _ = self.ramet.remove_snapshot(&self.snapshot);
    }
}

pub fn run(mut config: Config) -> Result<()> {
    let switched = config.host == HostKind::Native && !ramet_manager::has_hardware_virtualization();
    if switched {
        config.host = HostKind::Emulated;
    }
    if config.host == HostKind::Emulated {
        output::line(
            "This runs in the emulated host, where everything is many times slower than on hardware.",
        )?;
    }
    show(&super::common::open(config)?)?;
    if switched {
        output::line(
            "This CPU has no hardware virtualization. To go on here: ramet host use emulated",
        )?;
    }
    output::line("Next: ramet run builtin -- echo hello")
}

fn show(ramet: &Ramet) -> Result<()> {
    let base: Name = format!("demo-{}", std::process::id()).parse()?;
    let mut cleanup = Cleanup { ramet, vms: Vec::new(), snapshot: base.clone() };
    let shell = |vm: &Name, script: &str| -> Result<String> {
        let command =
            Exec { argv: ["sh", "-c", script].map(Into::into).into(), ..Default::default() };
        Ok(String::from_utf8(ramet.exec(vm, command)?.output()?.success()?)?.trim().into())
    };

    let guest = Guest::Linux { image: "builtin".into(), kernel: None };
    let booted = ramet.boot(&base, &guest, &Default::default(), Default::default())?;
    cleanup.vms.push(base.clone());
    output::line(format_args!(
        "1. Booted Linux with {} in {}.",
        size(booted.memory_bytes),
        total(&booted)
    ))?;
    let state = shell(&base, WARM_UP)?;
    output::line(format_args!(
        "2. Warmed it: 16 MiB of data in memory, and the random word {state} on disk."
    ))?;
    let snapshot = ramet.save(&base, &base, false)?;
    let pause = micros(snapshot.pause_us);
    let stored = size(snapshot.stored_bytes);
    output::line(format_args!("3. Saved a snapshot of {stored}, pausing it for {pause}."))?;

    let started = Instant::now();
    let mut clones = Vec::new();
    for _ in 0..CLONES {
        let clone = ramet.clone_snapshot(&base, Clones::Count(1), Default::default())?.remove(0);
        cleanup.vms.push(clone.name.clone());
        clones.push(clone.name);
    }
    output::line(format_args!(
        "4. Started {CLONES} clones, one after another, in {:.1?}.",
        started.elapsed()
    ))?;

    let step = ramet.progress().step("writing the same files in every clone");
    clones.iter().try_for_each(|clone| shell(clone, SCRIBBLE).map(drop))?;
    let rows = clones.iter().map(|clone| {
        let seen = shell(clone, REPORT)?;
        let expected = format!("{state} {clone} {clone} {}", 16 << 20);
        ensure!(seen == expected, "{clone} saw {seen:?}, and not {expected:?}");
        let info = ramet.inspect(clone)?;
        let private = size(info.usage.as_ref().map_or(0, |usage| usage.private_bytes));
        Ok(format!("   {clone}\t{state}\tonly its own\t{}\t{private}", total(&info)))
    });
    let rows = rows.collect::<Result<Vec<_>>>()?;
    let leaked = shell(&base, "cat /mine /dev/shm/mine 2>/dev/null; true")?;
    ensure!(leaked.is_empty(), "the original saw its clones' writes: {leaked:?}");
    drop(step);

    output::line(
        "5. Each wrote its name to the same two files, on disk and in memory, and read them back:",
    )?;
    output::table("   CLONE\tWARM STATE\tWRITES SEEN\tREADY IN\tPRIVATE MEMORY", rows)?;
    output::line(
        "All share the one warm state. None sees another's writes, and the original sees none.",
    )
}

fn total(vm: &VmInfo) -> String {
    micros(vm.timings_us["total"])
}
