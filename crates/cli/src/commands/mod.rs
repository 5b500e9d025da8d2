//! The commands, and the dispatch to them.

mod boot;
mod copy;
mod demo;
mod host;
mod image;
mod run;
mod serve;
mod snapshot;
mod survey;

use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};
use ramet_manager::{Config, Name, Ramet};

use crate::flags::{self, CloneFlags, GrantFlags, RestoreFlags};
use crate::output;
use crate::session::Session;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Boot, warm, snapshot, clone 16 ways, prove isolation and show timings
    Demo,
    /// Say what this host can do, and the fix for what it cannot
    Doctor(survey::Format),
    /// Run a command in a throwaway clone of an image or a snapshot
    Run(Box<run::Run>),
    /// Boot a VM from an image, or a bare one from a kernel
    Boot(Box<boot::Boot>),
    /// Run a command in a VM
    Exec(run::Exec),
    /// Start clones of a snapshot
    Clone {
        snapshot: Name,
        #[command(flatten)]
        clones: CloneFlags,
        #[command(flatten)]
        restore: RestoreFlags,
    },
    /// Clone a running VM, which keeps running
    Fork {
        vm: Name,
        #[command(flatten)]
        clones: CloneFlags,
        #[command(flatten)]
        restore: RestoreFlags,
    },
    /// Put a VM back to a snapshot, in place
    Restore {
        vm: Name,
        snapshot: Name,
        #[command(flatten)]
        restore: RestoreFlags,
    },
    /// Save, list, check, move and remove snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Pull, list and remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Copy files into or out of a VM
    Cp(copy::Cp),
    /// List VMs
    Ls(survey::Format),
    /// Describe a VM, as JSON
    Inspect { vm: Name },
    /// Print what a VM has sent to COM1, and what its network denied
    Logs { vm: Name },
    /// Join stdin and stdout to a VM's COM1
    Console { vm: Name },
    /// Stop the vCPUs of VMs
    Pause(Vms),
    /// Let paused or hibernated VMs go on
    Resume(Vms),
    /// Save the memory of VMs to disk, and free it
    Hibernate(Vms),
    /// Shut VMs down, and keep their disks
    Stop {
        #[command(flatten)]
        vms: Vms,
        /// How long a guest has to power off before it is killed
        #[arg(long, value_name = "T", default_value = "20s", value_parser = flags::duration)]
        timeout: Duration,
    },
    /// Boot a stopped VM from its disk
    Start {
        vm: Name,
        #[command(flatten)]
        grants: GrantFlags,
    },
    /// Remove VMs, and their disks
    Rm {
        #[command(flatten)]
        vms: Vms,
        /// Kill those that are running
        #[arg(short, long)]
        force: bool,
    },
    /// Put right what killed commands left behind
    Gc {
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Serve sandboxes over HTTP, to E2B's SDKs
    Serve(Box<serve::Serve>),
    /// Choose and manage where VMs run
    #[command(subcommand)]
    Host(host::Command),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
}

#[derive(clap::Args)]
pub struct Vms {
    #[arg(required = true, value_name = "VM")]
    names: Vec<Name>,
}

impl Command {
    /// Returns the exit code.
    pub fn run(self) -> Result<u8> {
        let ramet = || crate::open(config()?);
        match self {
            Self::Run(run) => return run.run(&ramet()?),
            Self::Exec(exec) => return exec.run(&ramet()?),
            Self::Host(command) => return command.run(config()?),
            Self::Snapshot(command) => return command.run(&ramet()?),
            Self::Image(command) => return command.run(&ramet()?),
            Self::Console { vm } => {
                return Session::begin(None, None)?.console(ramet()?.console(&vm)?);
            }
            Self::Pause(vms) => return each(&ramet()?, &vms.names, Ramet::pause),
            Self::Resume(vms) => return each(&ramet()?, &vms.names, Ramet::resume),
            Self::Hibernate(vms) => return each(&ramet()?, &vms.names, Ramet::hibernate),
            Self::Rm { vms, force } => {
                return each(&ramet()?, &vms.names, |ramet, vm| ramet.remove(vm, force));
            }
            Self::Stop { vms, timeout } => {
                return each(&ramet()?, &vms.names, |ramet, vm| {
                    let forced = ramet.stop(vm, timeout).map(|polite| !polite)?;
                    Ok(forced.then(|| {
                        output::note(format_args!("{vm} did not power off in time, and was killed"))
                    }))
                });
            }
            Self::Serve(serve) => serve.run(config()?),
            Self::Demo => demo::run(config()?),
            Self::Doctor(format) => survey::doctor(&ramet()?, format),
            Self::Cp(cp) => cp.run(&ramet()?),
            Self::Boot(boot) => boot.run(&ramet()?),
            Self::Clone { snapshot, clones, restore } => output::started(
                &ramet()?.clone_snapshot(&snapshot, clones.into(), restore.into())?,
            ),
            Self::Fork { vm, clones, restore } => {
                output::started(&ramet()?.fork(&vm, clones.into(), restore.into())?)
            }
            Self::Restore { vm, snapshot, restore } => {
                output::warn_of_fallback(&ramet()?.restore(&vm, &snapshot, restore.into())?);
                Ok(())
            }
            Self::Ls(format) => survey::vms(&ramet()?, format),
            Self::Inspect { vm } => output::json(&ramet()?.inspect(&vm)?),
            Self::Logs { vm } => Ok(ramet()?.logs(&vm, &mut std::io::stdout())?),
            Self::Start { vm, grants } => Ok(ramet()?.start(&vm, grants.into()).map(drop)?),
            Self::Gc { dry_run } => ramet()?.gc(dry_run)?.iter().try_for_each(output::line),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut crate::Cli::command(), "ramet", &mut script);
                output::line(String::from_utf8(script)?.trim_end())
            }
            Self::Manual { folder } => Ok(clap_mangen::generate_to(crate::Cli::command(), folder)?),
        }
        .map(|()| 0)
    }
}

fn config() -> Result<Config> {
    let mut config = Config::load()?;
    config.binary = std::env::current_exe()?;
    Ok(config)
}

/// Goes on after a failure, as `rm` does.
fn each<N, T>(
    ramet: &Ramet,
    names: &[N],
    act: impl Fn(&Ramet, &N) -> ramet_manager::Result<T>,
) -> Result<u8> {
    let failures = names.iter().filter_map(|name| act(ramet, name).err());
    Ok(failures.map(|error| output::report(&error.into())).max().unwrap_or(0))
}
