//! What this binary does when Ramet itself starts it. None of it is for users, or in `--help`.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use ramet_manager::roles::{self, Job};
use ramet_manager::{Config, Ramet, VmInfo};
use ramet_spawn::{DELEGATED_SPAWNER_ROLE, SPAWNER_ROLE, SingleThreaded};

use crate::output;

/// The guests share one emulated CPU. With more at once, each would miss its time-out.
const PARALLEL_STOPS: usize = 8;
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Role {
    Spawner,
    DelegatedSpawner,
    /// Supervises the emulated host, from outside it.
    Emulator,
    /// In the emulated host: carries out one call.
    Service,
    /// In the emulated host: succeeds if any VM has a process.
    Busy,
    /// In the emulated host: shuts down the VMs.
    StopAll,
}

impl Role {
    /// Nothing for an ordinary command.
    pub fn named(first_argument: &str) -> Option<Self> {
        Some(match first_argument {
            SPAWNER_ROLE => Self::Spawner,
            DELEGATED_SPAWNER_ROLE => Self::DelegatedSpawner,
            "__emulator" => Self::Emulator,
            "__service" => Self::Service,
            "__busy" => Self::Busy,
            "__stop-all" => Self::StopAll,
            _ => return None,
        })
    }

    /// Returns the exit code.
    pub fn play(self, single_threaded: SingleThreaded) -> Result<u8> {
        match self {
            Self::Spawner => ramet_spawn::serve_stdin::<Job>(single_threaded)?,
            Self::DelegatedSpawner => ramet_spawn::serve_delegated::<Job>(single_threaded)?,
            Self::Emulator => return Ok((roles::supervise() != ExitCode::SUCCESS).into()),
            Self::Service => roles::serve(config_of_given_home()?, single_threaded)?,
            Self::Busy => {
                let vms =
                    config_of_given_home().and_then(|config| Ok(Ramet::open(config)?.list()?));
                return Ok(vms.is_ok_and(|vms| vms.iter().all(|vm| vm.pid.is_none())).into());
            }
            Self::StopAll => stop_all(&Ramet::open(config_of_given_home()?)?)?,
        }
        Ok(0)
    }
}

/// The home folder is the second argument.
fn config_of_given_home() -> Result<Config> {
    let mut config = Config::load_from(Path::new(&std::env::args_os().nth(2).unwrap_or_default()))?;
    config.binary = std::env::current_exe()?;
    Ok(config)
}

/// Shuts down the VMs that have a process, before the emulated host ends. Hibernated ones stay so.
fn stop_all(ramet: &Ramet) -> Result<()> {
    let live = Mutex::new(ramet.list()?.into_iter().filter(|vm| vm.pid.is_some()));
    let next = || live.lock().expect("no holder panics").next();
    std::thread::scope(|scope| {
        for _ in 0..PARALLEL_STOPS {
            scope.spawn(|| {
                while let Some(VmInfo { name, .. }) = next() {
                    match ramet.stop(&name, POWER_OFF_TIMEOUT) {
                        Ok(true) => {}
                        Ok(false) => output::note(format_args!("{name} had to be killed")),
                        Err(error) => output::note(error),
                    }
                }
            });
        }
    });
    Ok(())
}
