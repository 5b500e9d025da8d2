//! `cargo xtask soak`: many operations for a long time, after which nothing may be left behind.

mod leaks;
mod linux;
mod probe;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use ramet_manager::{Config, HostKind, Ramet, VmInfo};

use crate::bench::{process, release_binary};

#[derive(clap::Args)]
pub struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// The ramet binary [default: build it for release]
    #[arg(long, value_name = "PATH")]
    ramet: Option<PathBuf>,
    /// How many clones `cycles` makes and removes
    #[arg(long, default_value_t = 10_000)]
    cycles: u64,
    /// How many clones `crowd` keeps alive
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(11..=4096))]
    crowd: u32,
    /// How long `linux` goes on
    #[arg(long, default_value_t = 30)]
    minutes: u64,
    /// Decides what `linux` does
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Clone `probe` and remove it, over and over
    Cycles,
    /// Keep many clones of `probe` alive, and time one more
    Crowd,
    /// Random operations on Linux guests, with random kills
    Linux,
}

/// A fresh home folder, through the Rust API and the command line.
struct Home {
    api: Ramet,
    folder: tempfile::TempDir,
}

pub fn run(options: &Options) -> Result<()> {
    let binary = release_binary(options.ramet.as_deref())?;
    for part in if options.parts.is_empty() { Part::value_variants() } else { &options.parts } {
        let emulated = matches!(part, Part::Linux) && !ramet_manager::has_hardware_virtualization();
        let home = Home::new(
            binary.clone(),
            if emulated { HostKind::Emulated } else { HostKind::Native },
        )?;
        match part {
            Part::Cycles => probe::cycles(&home, options.cycles),
            Part::Crowd => probe::crowd(&home, options.crowd),
            Part::Linux => linux::run(&home, options.minutes, options.seed),
        }?;
    }
    Ok(())
}

/// The folder that holds the cgroups of all VMs of a home.
fn cgroups_of(vm: &VmInfo) -> Result<PathBuf> {
    Ok(vm.cgroup.as_deref().and_then(Path::parent).context("the soak needs cgroups")?.into())
}

impl Home {
    fn new(binary: PathBuf, host: HostKind) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut config = Config::load_from(folder.path())?;
        (config.binary, config.host, config.offline) = (binary, host, true);
        Ok(Self { api: Ramet::open(config)?, folder })
    }

    /// `line` is split at spaces.
    fn command(&self, line: &str) -> Command {
        let mut command = self.program(&self.api.config().binary);
        command.args(line.split(' '));
        command
    }

    /// Takes a script to run where the VMs are. There `$RAMET` is the binary, and `$RAMET_HOME` the store.
    fn shell(&self) -> Command {
        if self.api.config().host == HostKind::Emulated {
            return self.command("host exec -e RAMET=ramet -e RAMET_HOME=/store -- sh -c");
        }
        let mut shell = self.program("sh".as_ref());
        shell.env("RAMET", &self.api.config().binary).arg("-c");
        shell
    }

    fn program(&self, path: &Path) -> Command {
        let mut command = Command::new(path);
        command.env("RAMET_HOST", self.api.config().host.to_string());
        command.env("RAMET_HOME", self.folder.path()).env("RAMET_OFFLINE", "true");
        command
    }

    fn ramet(&self, line: &str) -> Result<String> {
        process::output(&mut self.command(line))
    }
}

impl Drop for Home {
    /// After a failure there may be VMs.
    fn drop(&mut self) {
        self.api.list().iter().flatten().for_each(|vm| _ = self.api.remove(&vm.name, true));
        _ = self.api.gc(false).and_then(|_| self.api.stop_emulator());
    }
}
