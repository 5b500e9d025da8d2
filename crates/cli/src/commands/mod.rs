//! The commands, and the dispatch to them.

mod boot;
mod common;
mod copy;
mod demo;
mod doctor;
mod host;
mod image;
mod kernel;
mod run;
mod serve;
mod snapshot;
mod survey;

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use ramet_manager::{Config, Name, Ramet};

use self::common::{for_each, open};
use crate::feedback;
use crate::flags::{self, CloneFlags, GrantFlags, RestoreFlags};
use crate::output;
use crate::session::Session;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Boot, warm, snapshot, clone 16 ways, prove isolation and show timings
    Demo,
    /// Say what this host can do and the fix for what it cannot, and start a guest to prove it
    Doctor(doctor::Doctor),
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
    /// List, update and import the kernels that guests boot
    #[command(subcommand)]
    Kernel(kernel::Command),
    /// Copy files into or out of a VM
    Cp(copy::Cp),
    /// List VMs
    Ls(survey::Format),
    /// Describe a VM, as JSON
    Inspect { vm: Name },
    /// Print a VM's console output, what its network denied, and the logs of its own processes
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
        /// Kill those that are running, and remove those that are damaged
        #[arg(short, long)]
        force: bool,
    },
    /// Put right what killed commands left behind, and free what nothing needs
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
    /// Returns the exit code. `interface` gives the description of the whole command line.
    pub fn run(
        self,
        config: impl FnOnce() -> Result<Config>,
        interface: fn() -> clap::Command,
    ) -> Result<u8> {
        match self {
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut interface(), "ramet", &mut script);
                output::line(String::from_utf8(script)?.trim_end())?;
            }
            Self::Manual { folder } => clap_mangen::generate_to(interface(), folder)?,
            Self::Serve(serve) => serve.run(config()?)?,
            Self::Demo => demo::run(config()?)?,
            command => return command.run_on(&open(config()?)?),
        }
        Ok(0)
    }

    fn run_on(self, ramet: &Ramet) -> Result<u8> {
        match self {
            Self::Run(run) => return run.run(ramet),
            Self::Exec(exec) => return exec.run(ramet),
            Self::Host(command) => return command.run(ramet),
            Self::Snapshot(command) => return command.run(ramet),
            Self::Image(command) => return command.run(ramet),
            Self::Console { vm } => {
                return Session::begin(None, None)?.console(ramet.console(&vm)?);
            }
            Self::Pause(vms) => return for_each(ramet, &vms.names, Ramet::pause),
            Self::Resume(vms) => {
                return for_each(ramet, &vms.names, |ramet, vm| {
                    ramet.resume(vm).map(|vm| feedback::tell_picked_ports(&vm))
                });
            }
            Self::Hibernate(vms) => return for_each(ramet, &vms.names, Ramet::hibernate),
            Self::Rm { vms, force } => {
                return for_each(ramet, &vms.names, |ramet, vm| ramet.remove(vm, force));
            }
            Self::Stop { vms, timeout } => {
                return for_each(ramet, &vms.names, |ramet, vm| {
                    if !ramet.stop(vm, timeout)? {
                        output::note(format_args!(
                            "{vm} did not power off in time, and was killed"
                        ));
                    }
                    Ok(())
                });
            }
            Self::Doctor(doctor) => doctor.run(ramet),
            Self::Kernel(command) => command.run(ramet),
            Self::Cp(cp) => cp.run(ramet),
            Self::Boot(boot) => boot.run(ramet),
            Self::Clone { snapshot, clones, restore } => feedback::started(&ramet.clone_snapshot(
                &snapshot,
                clones.into(),
                restore.into(),
            )?),
            Self::Fork { vm, clones, restore } => {
                feedback::started(&ramet.fork(&vm, clones.into(), restore.into())?)
            }
            Self::Restore { vm, snapshot, restore } => {
                let vm = ramet.restore(&vm, &snapshot, restore.into())?;
                feedback::warn_of_fallback(&vm);
                if vm.restore.as_ref().is_none_or(|restore| !restore.rewound) {
                    feedback::tell_picked_ports(&vm);
                }
                Ok(())
            }
            Self::Ls(format) => survey::vms(ramet, format),
            Self::Inspect { vm } => output::json(&ramet.inspect(&vm)?),
            Self::Logs { vm } => Ok(ramet.logs(&vm, &mut std::io::stdout())?),
            Self::Start { vm, grants } => {
                feedback::tell_picked_ports(&ramet.start(&vm, grants.into())?);
                Ok(())
            }
            Self::Gc { dry_run } => ramet.gc(dry_run)?.iter().try_for_each(output::line),
            Self::Completions { .. } | Self::Manual { .. } | Self::Serve(_) | Self::Demo => {
                unreachable!("`run` has handled it")
            }
        }
        .map(|()| 0)
    }
}
