//! The home folder in which one part of the soak runs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use ramet_manager::{Config, HostKind, Ramet, VmInfo};

use crate::bench::process;

/// A fresh home folder, through the Rust API and the command line.
pub struct Home {
    pub api: Ramet,
    pub folder: tempfile::TempDir,
}

/// The folder that holds the cgroups of all VMs of a home.
pub fn cgroups_of(vm: &VmInfo) -> Result<PathBuf> {
    Ok(vm.cgroup.as_deref().and_then(Path::parent).context("the soak needs cgroups")?.into())
}

impl Home {
    pub fn new(binary: PathBuf, host: HostKind) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut config = Config::load_from(folder.path())?;
        config.binary = binary;
        config.host = host;
        config.offline = true;
        Ok(Self { api: Ramet::open(config)?, folder })
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(&self.api.config().binary);
        command.args(line.split(' '));
        command
    }

    /// Takes a script to run where the VMs are. There `$RAMET` is the binary, and `$RAMET_HOME` the store.
    pub fn shell(&self) -> Command {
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

    pub fn ramet(&self, line: &str) -> Result<String> {
        process::output(&mut self.command(line))
    }
}

impl Drop for Home {
    /// After a failure there may be VMs.
    fn drop(&mut self) {
        for vm in self.api.list().unwrap_or_default() {
            _ = self.api.remove(&vm.name, true);
        }
        _ = self.api.gc(false).and_then(|_| self.api.stop_emulator());
    }
}
