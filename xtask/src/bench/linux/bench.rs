//! What the rows share: the binary, a scratch folder, and ways to run commands in it.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::bench::process;

pub const MIB: u64 = 1 << 20;

pub struct Bench {
    pub binary: PathBuf,
    pub scratch: tempfile::TempDir,
    pub cache: Option<PathBuf>,
    pub emulated: bool,
    pub mib: u64,
    pub root: Option<PathBuf>,
}

impl Bench {
    pub fn host(&self) -> &'static str {
        if self.emulated { "emulated" } else { "native" }
    }

    pub fn cache(&self) -> PathBuf {
        self.cache.clone().unwrap_or_else(|| self.scratch.path().join("cache"))
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(line.split(' ')).current_dir(&self.scratch).env("RAMET_HOME", "home");
        command.env("RAMET_HOST", self.host()).env("RAMET_CACHE", self.cache());
        command.env("RAMET_OFFLINE", "true");
        command
    }

    pub fn ramet(&self, line: &str) -> Result<String> {
        process::output(&mut self.command(line))
    }

    /// Runs a script on this machine, in the scratch folder.
    pub fn shell(&self, script: &str) -> Result<String> {
        process::output(Command::new("sh").args(["-ec", script]).current_dir(&self.scratch))
    }

    pub fn rate(&self, label: &str, time: Duration) -> (String, f64) {
        (label.into(), self.mib as f64 / time.as_secs_f64())
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        _ = self.ramet(if self.emulated { "host stop" } else { "rm -f vm" });
    }
}
