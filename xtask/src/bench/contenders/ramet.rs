//! Ramet with its default settings, through its command line unless a method says otherwise.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ramet_manager::{Clones, Config, Exec, HostKind, RestoreOptions, Session, Throwaway};
use ramet_probe::Probe;
use rustix::process::Signal;
use serde_json::Value;

use super::contender::{Contender, Mode};
use crate::bench::guest::Guest;
use crate::bench::payload::Payload;
use crate::bench::process;
use crate::bench::workload::{MEMORY_MIB, Question};

/// The name of the warmed guest's snapshot.
pub const BASE: &str = "base";
/// The name of the warmed Linux guest's.
pub const LINUX: &str = "linux";
/// That of the one that has run each real program.
pub const WARMED: &str = "warmed";

#[derive(Clone)]
pub struct Ramet {
    settings: Vec<(&'static str, String)>,
    binary: PathBuf,
    probe: Payload,
    home: PathBuf,
    pub api: ramet_manager::Ramet,
}

/// A named VM, which is removed when this is dropped.
pub struct Vm<'a> {
    ramet: &'a Ramet,
    pub name: String,
}

impl Ramet {
    pub fn prepare(binary: Option<&Path>, probe: &Payload, home: PathBuf) -> Result<Self> {
        let binary = self::binary(binary)?;
        let mut config = Config::load_from(&home)?;
        config.binary = binary.clone();
        config.host = HostKind::Native;
        let api = ramet_manager::Ramet::open(config)?;
        let this = Self { settings: Vec::new(), binary, probe: probe.clone(), home, api };
        this.boot()?.save(BASE)?;
        Ok(this)
    }

    /// The same home, with one setting changed.
    pub fn with(&self, variable: &'static str, value: &str) -> Self {
        let mut changed = self.clone();
        changed.settings.push((variable, value.into()));
        changed
    }

    /// Boots and warms a guest.
    pub fn boot(&self) -> Result<Vm<'_>> {
        let vm = self.boot_with("1", &format!("{MEMORY_MIB}M"))?;
        vm.console()?.warm(&self.probe)?;
        Ok(vm)
    }

    pub fn boot_with(&self, cpus: &str, memory: &str) -> Result<Vm<'_>> {
        let kernel = self.probe.kernel.to_string_lossy();
        self.create(&[
            "boot", "booted", "--bare", "--kernel", &kernel, "--cpus", cpus, "--memory", memory,
        ])
    }

    pub fn boot_image(&self, image: &str) -> Result<Vm<'_>> {
        self.create(&["boot", "booted", image])
    }

    /// The next clone of `snapshot` is then like its very first.
    pub fn forget_hints(&self, snapshot: &str) -> Result<()> {
        for mode in ["mmap", "ondemand"] {
            std::fs::write(self.home.join(format!("snapshots/{snapshot}/{mode}.hint")), "")?;
        }
        Ok(())
    }

    pub fn clone_of(&self, snapshot: &str) -> Result<Vm<'_>> {
        self.create(&["clone", snapshot])
    }

    /// Runs a throwaway clone, and waits for its answer.
    pub fn run(&self, snapshot: &str, mode: Mode, question: Question) -> Result<Guest> {
        let mode = match mode {
            Mode::Mmap => "mmap",
            Mode::Copy => "copy",
            Mode::OnDemand => "ondemand",
        };
        let mut guest = self.attach(&["run", "--restore-mode", mode, snapshot])?;
        guest.ask(question)?;
        Ok(guest)
    }

    /// The same as [`Self::run`] in `mmap` mode, through the Rust API.
    pub fn run_by_api(&self, snapshot: &str, question: Question) -> Result<Throwaway> {
        let run = self.api.run(&snapshot.parse()?, Default::default(), Default::default(), true)?;
        let Session::Console(console) = run.session else { bail!("{snapshot} is not bare") };
        ask(Probe::new(console), question).map(|()| run.vm)
    }

    pub fn remove_snapshot(&self, snapshot: &str) -> Result<()> {
        self.output(&["snapshot", "rm", snapshot]).map(drop)
    }

    /// How long the source was paused when a snapshot was saved.
    pub fn pause_of(&self, snapshot: &str) -> Result<Duration> {
        let details = self.json(&["snapshot", "inspect", snapshot])?;
        Ok(Duration::from_micros(details["pause_us"].as_u64().context("no pause_us")?))
    }

    fn create(&self, arguments: &[&str]) -> Result<Vm<'_>> {
        Ok(Vm { ramet: self, name: self.output(arguments)?.trim().to_owned() })
    }

    pub fn attach(&self, arguments: &[&str]) -> Result<Guest> {
        Guest::on_pipes(&mut self.command(arguments), Signal::TERM)
    }

    fn json(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.output(arguments)?)?)
    }

    pub fn output(&self, arguments: &[&str]) -> Result<String> {
        process::output(&mut self.command(arguments))
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).env("RAMET_HOME", &self.home).env("RAMET_HOST", "native");
        command.envs(self.settings.clone());
        command
    }
}

fn ask(mut probe: Probe<UnixStream>, question: Question) -> Result<()> {
    question.send(&mut probe)?;
    question.check(&probe.receive()?)
}

/// The binary that was given, or else a release build.
pub fn binary(given: Option<&Path>) -> Result<PathBuf> {
    given.map_or_else(build, |given| Ok(std::path::absolute(given)?))
}

fn build() -> Result<PathBuf> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // As `make install` builds it.
    cargo.args([
        "rustc",
        "--release",
        "--package=ramet",
        "--message-format=json-render-diagnostics",
    ]);
    cargo.args(["--bin=ramet", "--", "-Ctarget-feature=+crt-static"]);
    process::output(cargo.stderr(Stdio::inherit()))?
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no ramet binary")
}

impl<'a> Vm<'a> {
    pub fn console(&self) -> Result<Guest> {
        self.ramet.attach(&["console", &self.name])
    }

    pub fn save(&self, snapshot: &str) -> Result<()> {
        self.ramet.output(&["snapshot", "save", &self.name, snapshot]).map(drop)
    }

    pub fn restore(&self, snapshot: &str) -> Result<()> {
        self.ramet.output(&["restore", &self.name, snapshot]).map(drop)
    }

    /// The same as [`Self::restore`], through the Rust API.
    pub fn restore_by_api(&self, snapshot: &str) -> Result<()> {
        self.ramet.api.restore(
            &self.name.parse()?,
            &snapshot.parse()?,
            RestoreOptions::default(),
        )?;
        Ok(())
    }

    /// Runs a real program through the Rust API.
    pub fn run_job(&self, job: &str) -> Result<()> {
        let command = Exec { argv: vec!["/jobs/run".into(), job.into()], ..Default::default() };
        let said = self.ramet.api.exec(&self.name.parse()?, command)?.output()?.success()?;
        ensure!(said == b"ok\n", "{job} said {:?}", String::from_utf8_lossy(&said));
        Ok(())
    }

    pub fn console_by_api(&self) -> Result<Probe<UnixStream>> {
        Ok(Probe::new(self.ramet.api.console(&self.name.parse()?)?))
    }

    pub fn fork(&self) -> Result<Vm<'a>> {
        self.ramet.create(&["fork", &self.name])
    }

    /// Forks through the Rust API, and waits for the child's answer.
    pub fn fork_by_api(&self, question: Question) -> Result<Vm<'a>> {
        let source = self.name.parse()?;
        let one = Clones::Count(1);
        let child = self.ramet.api.fork(&source, one, Default::default())?.remove(0);
        let child = Vm { ramet: self.ramet, name: child.name.to_string() };
        ask(child.console_by_api()?, question).map(|()| child)
    }

    pub fn inspect(&self) -> Result<Value> {
        self.ramet.json(&["inspect", &self.name])
    }
}

impl Drop for Vm<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.ramet.output(&["rm", "-f", &self.name]) {
            eprintln!("warning: {error:#}");
        }
    }
}

impl Contender for Ramet {
    fn name(&self) -> &'static str {
        "Ramet"
    }

    fn supports(&self, _: Mode) -> bool {
        true
    }

    fn memory_file(&self) -> Result<PathBuf> {
        self.api.inspect_snapshot(&BASE.parse()?)?.files.pop().context("it has no layer")
    }

    fn clone_and_ask(&self, mode: Mode, question: Question) -> Result<Guest> {
        self.run(BASE, mode, question)
    }
}
