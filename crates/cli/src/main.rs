//! The `ramet` command: arguments in, output and an exit code out.

mod commands;
mod flags;
#[cfg(test)]
mod manual;
mod output;
mod roles;
mod session;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use ramet_manager::{Config, Ramet};

/// As in Docker, this status is Ramet's own failure, and never a command's.
const FAILURE: u8 = 125;

/// Warm a Linux microVM once, and start copy-on-write clones of it in milliseconds.
#[derive(Parser)]
#[command(name = "ramet", version, after_help = "Start with `ramet demo`.")]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let outcome = roles::play().unwrap_or_else(|| match Cli::try_parse() {
        Ok(cli) => cli.command.run(),
        Err(usage) => {
            _ = usage.print();
            Ok(if usage.use_stderr() { FAILURE } else { 0 })
        }
    });
    // What is still buffered would otherwise be written at exit, where a failure goes unnoticed.
    let outcome = outcome.and_then(|code| Ok(std::io::stdout().flush().map(|()| code)?));
    ExitCode::from(outcome.unwrap_or_else(|error| output::report(&error)))
}

fn open(mut config: Config) -> anyhow::Result<Ramet> {
    #[expect(unsafe_code, reason = "a promise to the library, and a hint to the allocator")]
    // SAFETY: every command restores its VMs outside any step that shows progress, and before it
    // starts a thread of its own.
    unsafe {
        config.allow_fork();
        // Our threads, and a VMM's, allocate too little to repay mapping an arena each.
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    Ok(Ramet::with_progress(config, output::progress())?)
}
