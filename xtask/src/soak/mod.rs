//! `cargo xtask soak`: many operations for a long time, after which nothing may be left behind.

mod home;
mod leaks;
mod linux;
mod probe;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use ramet_manager::HostKind;

use self::home::Home;
use crate::bench::release_binary;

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
