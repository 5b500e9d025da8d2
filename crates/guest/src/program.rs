//! Runs the host's own programs.

use std::process::{Command, Stdio};

use crate::error::{Error, Result};

/// Runs `command` to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let run = match command.env("LC_ALL", "C").stdin(Stdio::null()).output() {
        Ok(run) => run,
        Err(source) => return Err(Error::Spawn { program, source }),
    };
    if !run.status.success() {
        let stderr = String::from_utf8_lossy(&run.stderr).trim().into();
        return Err(Error::Program { program, status: run.status, stderr });
    }
    Ok(String::from_utf8_lossy(&run.stdout).into())
}

/// Looks in `PATH`, and in the system folders that a plain user's `PATH` leaves out.
pub fn find(name: &str) -> impl Iterator<Item = std::path::PathBuf> {
    let mut folders: Vec<_> =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    folders.extend(["/usr/sbin", "/sbin"].map(Into::into));
    folders.into_iter().map(move |folder| folder.join(name)).filter(|path| path.is_file())
}
