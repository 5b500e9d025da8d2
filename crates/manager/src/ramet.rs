//! The handle that every call goes through, and the calls about its host.

use std::sync::Arc;

use ramet_emulator::Emulator;
use ramet_protocol::service::{Exec, Service};

use crate::host::{Host, Remote};
use crate::local::Local;
use crate::{Check, Config, EmulatorStatus, Error, HostKind, Process, Progress, Result};

/// One home folder, on one host. It is cheap to clone, and can be shared between threads.
/// Any number of processes may use the same home folder at once.
#[derive(Clone, Debug)]
pub struct Ramet(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    config: Config,
    progress: Progress,
    host: Host,
}

impl Ramet {
    /// Makes the home folder if need be.
    pub fn open(config: Config) -> Result<Self> {
        Self::with_progress(config, Progress::default())
    }

    /// Like [`Self::open`], for a caller that shows long steps.
    pub fn with_progress(config: Config, progress: Progress) -> Result<Self> {
        crate::local::make_private_folder(&config.home)?;
        // Calls that need the binary report it if it is missing.
        _ = crate::binary::pin(&config.binary);
        let host = match config.host {
            HostKind::Native => Host::Native(Box::new(Local::new(config.clone()))),
            HostKind::Emulated => {
                Host::Emulated(Box::new(Remote::new(config.clone(), progress.clone())))
            }
        };
        Ok(Self(Arc::new(Inner { config, progress, host })))
    }

    /// What it was opened with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// What it was opened with.
    pub fn progress(&self) -> &Progress {
        &self.0.progress
    }

    pub(crate) fn host(&self) -> &Host {
        &self.0.host
    }

    /// Puts right what killed commands left behind, and returns a line for each thing.
    pub fn gc(&self, dry_run: bool) -> Result<Vec<String>> {
        self.host().gc(dry_run)
    }

    /// What the host can do, and the fix for what it cannot.
    pub fn doctor(&self) -> Result<Vec<Check>> {
        let tool = |name: &str, program: &str, package: &str| {
            let found = which::which(program).or_else(|_| which::which(format!("/sbin/{program}")));
            let fix = |_| format!("{program} is missing; install {package}");
            Check::new(name, found.map(|path| path.display().to_string()).map_err(fix))
        };
        let mut checks = self.host().doctor()?;
        checks.push(tool("disks", "mke2fs", "e2fsprogs"));
        if !crate::has_hardware_virtualization() {
            checks.push(tool("emulation", "qemu-system-x86_64", "qemu-system-x86"));
        }
        Ok(checks)
    }

    /// The emulated host, if it is running.
    pub fn emulator_status(&self) -> Result<Option<EmulatorStatus>> {
        Emulator::status_in(&Remote::folder(self.config())).map_err(Error::failed)
    }

    /// Shuts down the VMs in the emulated host, and then the host. Returns whether it was running.
    pub fn stop_emulator(&self) -> Result<bool> {
        Emulator::stop_in(&Remote::folder(self.config())).map_err(Error::failed)
    }

    /// Runs a command in the emulated host itself, where BusyBox and `ramet` are.
    pub fn exec_in_emulator(&self, command: Exec) -> Result<Process> {
        let (timeout, remote) =
            (command.timeout, Remote::new(self.config().clone(), self.progress().clone()));
        Ok(Process::new(remote.connect(&Service::Exec(Box::new(command)))?, timeout))
    }
}
