//! `ramet host`.

use std::ffi::OsString;

use anyhow::Result;
use ramet_manager::{HostKind, Ramet};

use super::survey::Format;
use crate::flags::ExecFlags;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Choose where VMs run from now on: native or emulated. Each has its own VMs and snapshots
    Use { host: HostKind },
    /// Say which host is chosen, and whether the emulated one is running
    Status(Format),
    /// Shut down the VMs in the emulated host, and then the host
    Stop,
    /// Run a command in the emulated host itself
    Exec {
        #[command(flatten)]
        exec: ExecFlags,
        #[arg(last = true, required = true, value_name = "CMD")]
        argv: Vec<OsString>,
    },
}

impl Command {
    pub fn run(self, ramet: &Ramet) -> Result<u8> {
        match self {
            Self::Exec { exec, argv } => {
                return super::run::attend(
                    ramet.exec_in_emulator(exec.command(argv))?,
                    &exec,
                    None,
                );
            }
            Self::Use { host } => {
                ramet.config().choose_host(host)?;
                if host == HostKind::Emulated {
                    output::note(
                        "the emulated host is for trying and testing: it is slow, and no \
                         security boundary",
                    );
                }
            }
            Self::Stop => _ = ramet.stop_emulator()?,
            Self::Status(format) => {
                let host = ramet.config().host;
                let emulator = ramet.emulator_status()?;
                if format.json {
                    return output::json(
                        &serde_json::json!({ "host": host, "emulator": emulator }),
                    )
                    .map(|()| 0);
                }
                let emulator = emulator.map_or("not running".into(), |status| {
                    format!(
                        "running (pid {}, CPUs: {}, {})",
                        status.pid,
                        status.cpus,
                        output::size(status.memory)
                    )
                });
                output::line(format_args!("host: {host}\nemulator: {emulator}"))?;
            }
        }
        Ok(0)
    }
}
