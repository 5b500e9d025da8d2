//! The start of the `ramet` command on Linux.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use ramet_manager::Config;
use ramet_manager::roles::Job;
use ramet_spawn::{ForkedSpawner, SingleThreaded};

use crate::roles::Role;
use crate::{commands, failure, output};

/// The commands whose speed rests on starting a process. The others run `ramet` when they need one.
const COMMANDS_THAT_FORK: [&str; 5] = ["run", "clone", "fork", "resume", "serve"];

/// Warm a Linux microVM once, and start copy-on-write clones of it in milliseconds.
#[derive(Parser)]
#[command(name = "ramet", version, after_help = "Start with `ramet demo`.")]
pub struct Cli {
    /// Log each step, here and in the VMs that this starts. RAMET_LOG gives finer control
    #[arg(long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: commands::Command,
}

pub fn main() -> ExitCode {
    #[expect(unsafe_code, reason = "vouches that forking is sound")]
    // SAFETY: the program has done nothing before this, and the value is given up before any thread is started.
    let single_threaded = unsafe { SingleThreaded::assume() };
    let first_argument = std::env::args_os().nth(1).unwrap_or_default();
    let first_argument = first_argument.to_str().unwrap_or_default();
    let outcome = match Role::named(first_argument) {
        Some(role) => role.play(single_threaded),
        None => {
            let fork = || ForkedSpawner::fork::<Job>(single_threaded).ok();
            run(COMMANDS_THAT_FORK.contains(&first_argument).then(fork).flatten())
        }
    };
    // What is still buffered would otherwise be written at exit, where a failure goes unnoticed.
    let outcome = outcome.and_then(|code| Ok(std::io::stdout().flush().map(|()| code)?));
    ExitCode::from(outcome.unwrap_or_else(|error| failure::report(&error)))
}

/// Returns the exit code.
fn run(spawner: Option<ForkedSpawner>) -> Result<u8> {
    let Cli { verbose, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => return Ok(output::usage(&usage)),
    };
    let load_config = || {
        let mut config = Config::load()?;
        config.binary = std::env::current_exe()?;
        if verbose {
            config.log = Some("debug".into());
        }
        if let Some(spawner) = spawner {
            config.use_spawner(spawner);
        }
        Ok(config)
    };
    command.run(load_config, Cli::command)
}
