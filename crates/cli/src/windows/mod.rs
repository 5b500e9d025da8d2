//! The `ramet` command on Windows, which shows the back end at work with Ramet's test guest.

mod clone;
mod demo;
mod doctor;
mod guest;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};

use crate::output;

/// Boot a microVM once, and start copy-on-write clones of it.
#[derive(Parser)]
#[command(name = "ramet", version, after_help = "Ramet's other commands need Linux or WSL2.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Boot a test guest, snapshot it, clone it, prove isolation and show what each step costs
    Demo(demo::Demo),
    /// Say whether this machine can run the demo, and the fix if it cannot
    Doctor,
    #[command(name = clone::COMMAND, hide = true)]
    DemoClone(clone::DemoClone),
    #[command(external_subcommand)]
    Other(Vec<OsString>),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::try_parse() {
        Ok(cli) => run(cli.command),
        Err(usage) => return output::usage(&usage).into(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    output::note(error);
    output::FAILURE.into()
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Demo(demo) => demo.run(),
        Command::Doctor => doctor::run(),
        Command::DemoClone(clone) => clone.run(),
        Command::Other(words) => bail!(
            "there is no `ramet {}` on Windows, only `doctor` and `demo`; Ramet's other commands \
             need Linux or WSL2",
            words[0].display()
        ),
    }
}
