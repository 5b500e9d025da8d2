//! Random operations on Linux guests, some of them killed midway, against a plain model.
//!
//! Each guest keeps one number in memory and on its disk, and the model says which.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ramet_manager::{HostKind, State};

use super::home::{Home, cgroups_of};
use super::leaks::Inventory;
use crate::bench::process;

const MOST: usize = 4;
const MODES: [&str; 4] = ["mmap", "mmap", "copy", "ondemand"];

struct Soak<'a> {
    home: &'a Home,
    random: fastrand::Rng,
    vms: BTreeMap<String, u64>,
    snapshots: BTreeMap<String, u64>,
    steps: u64,
    kills: u64,
}

pub fn run(home: &Home, minutes: u64, seed: u64) -> Result<()> {
    let vms = BTreeMap::new();
    let snapshots = BTreeMap::from([("base".into(), 0)]);
    let random = fastrand::Rng::with_seed(seed);
    let mut soak = Soak { home, random, vms, snapshots, steps: 0, kills: 0 };
    home.ramet("boot base builtin --cpus 2 --memory 256M")?;
    soak.write("base")?;
    home.ramet("snapshot save base base")?;
    let cgroups = cgroups_of(&home.api.inspect(&"base".parse()?)?)?;
    home.ramet("rm -f base")?;
    let before = Inventory::take(home, &cgroups)?;

    let deadline = Instant::now() + Duration::from_secs(60 * minutes);
    while Instant::now() < deadline {
        soak.steps += 1;
        soak.step().with_context(|| format!("step {} of seed {seed}", soak.steps))?;
    }
    soak.vms.keys().try_for_each(|vm| home.ramet(&format!("rm -f {vm}")).map(drop))?;
    for snapshot in soak.snapshots.keys().filter(|name| *name != "base") {
        home.ramet(&format!("snapshot verify {snapshot}"))?;
        home.ramet(&format!("snapshot rm {snapshot}"))?;
    }
    before.expect_again(home, &cgroups)?;
    let Soak { steps, kills, .. } = soak;
    println!("linux: {steps} operations in {minutes} minutes, with {kills} kills; nothing leaked");
    Ok(())
}

impl Soak<'_> {
    fn step(&mut self) -> Result<()> {
        let new = format!("n{}", self.steps);
        let mode = MODES[self.random.usize(..MODES.len())];
        let (snapshot, stored) = self.random.choice(self.snapshots.clone()).expect("base stays");
        let Some((vm, held)) = self.random.choice(self.vms.clone()) else {
            return self.create(&format!("clone {snapshot} --name {new}"), new, stored);
        };
        match self.random.u8(..12) {
            0 | 1 if self.vms.len() >= MOST => {
                self.interrupt(&format!("rm -f {vm}"))?;
                self.forget(&vm)
            }
            0 => self.create(
                &format!("clone {snapshot} --name {new} --restore-mode {mode}"),
                new,
                stored,
            ),
            1 => self.create(&format!("fork {vm} --name {new} --restore-mode {mode}"), new, held),
            2 if self.snapshots.len() > MOST && snapshot != "base" => {
                self.snapshots.remove(&snapshot);
                self.home.ramet(&format!("snapshot rm {snapshot}")).map(drop)
            }
            2 | 3 if self.snapshots.len() <= MOST => {
                let finished = self.interrupt(&format!("snapshot save {vm} {new}"))?;
                if finished || self.home.api.inspect_snapshot(&new.parse()?).is_ok() {
                    self.snapshots.insert(new, held);
                }
                self.expect(&vm, &[held])
            }
            4 | 5 => {
                let finished = self.interrupt(&format!("restore {vm} {snapshot}"))?;
                self.expect(&vm, &[stored, if finished { stored } else { held }])
            }
            6 => {
                let rest = ["pause", "hibernate"][self.random.usize(..2)];
                self.interrupt(&format!("{rest} {vm}"))?;
                self.expect(&vm, &[held])
            }
            7 => {
                self.interrupt(&format!("run {snapshot} --net -- true"))?;
                let found = self.read(&format!("run {snapshot} --restore-mode {mode}"))?;
                ensure!(found == stored, "{snapshot} holds {found}, and not {stored}");
                Ok(())
            }
            8 if self.random.u8(..4) == 0 => {
                let pid = self.home.api.inspect(&vm.parse()?)?.pid.context("it has no VMM")?;
                self.on_host(&format!("kill -9 {pid}"))?;
                self.kills += 1;
                self.forget(&vm)
            }
            _ => self.write(&vm).map(|()| _ = self.vms.insert(vm, self.steps)),
        }
    }

    fn create(&mut self, line: &str, vm: String, number: u64) -> Result<()> {
        let finished = self.interrupt(line)?;
        match finished || self.home.api.inspect(&vm.parse()?).is_ok() {
            true => self.expect(&vm, &[number]),
            false => Ok(()),
        }
    }

    fn forget(&mut self, vm: &str) -> Result<()> {
        self.vms.remove(vm);
        match self.home.api.remove(&vm.parse()?, true) {
            Err(error) if error.kind() == ramet_manager::ErrorKind::NotFound => Ok(()),
            other => Ok(other?),
        }
    }

    /// Brings a VM back to running, if a kill has left it otherwise, and checks its number.
    fn expect(&mut self, vm: &str, allowed: &[u64]) -> Result<()> {
        match self.home.api.inspect(&vm.parse()?)?.state {
            State::Running => {}
            State::Paused | State::Hibernated => _ = self.home.ramet(&format!("resume {vm}"))?,
            State::Quarantined if allowed.len() > 1 => return self.forget(vm),
            state => anyhow::bail!("{vm} is {state}"),
        }
        let found = self.read(&format!("exec {vm}"))?;
        ensure!(allowed.contains(&found), "{vm} holds {found}, and not one of {allowed:?}");
        self.vms.insert(vm.into(), found);
        Ok(())
    }

    /// Runs a command, and one time in four kills it at a random moment. Returns whether it finished.
    fn interrupt(&mut self, line: &str) -> Result<bool> {
        if self.random.u8(..4) > 0 {
            return self.home.ramet(line).map(|_| true);
        }
        // It runs beside the VMs, so that the kill reaches the process that does the work.
        let delay = self.random.f64().powi(3) * if self.is_emulated() { 0.6 } else { 0.03 };
        let said = self.on_host(&format!(
            "\"$RAMET\" {line} >/dev/null & sleep {delay:.4}; kill -9 $! 2>/dev/null; wait $!; echo $?"
        ))?;
        ensure!(matches!(said.trim(), "0" | "137"), "`{line}` ended with status {said}");
        self.kills += u64::from(said.trim() != "0");
        self.home.api.gc(false)?;
        Ok(said.trim() == "0")
    }

    fn write(&self, vm: &str) -> Result<()> {
        let noise = "head -c 200000 /dev/urandom | tee /noise > /dev/shm/noise";
        let script = format!("echo {} | tee /disk > /dev/shm/memory; {noise}", self.steps);
        process::output(self.home.command(&format!("exec {vm} -- sh -ec")).arg(script)).map(drop)
    }

    fn read(&self, line: &str) -> Result<u64> {
        let script = "cmp /noise /dev/shm/noise; cmp /disk /dev/shm/memory; cat /disk";
        let mut command = self.home.command(&format!("{line} -- sh -ec"));
        Ok(process::output(command.arg(script).stdin(Stdio::null()))?.trim().parse()?)
    }

    fn is_emulated(&self) -> bool {
        self.home.api.config().host == HostKind::Emulated
    }

    fn on_host(&self, script: &str) -> Result<String> {
        process::output(self.home.shell().arg(script))
    }
}
