//! The executables that a clone runs before its first command, so that programs can reseed.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ramet_protocol::service::{Exec, Exit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, WaitOptions};

use crate::boot::sorted_entries;
use crate::children;
use crate::launch::Launcher;

const FOLDER: &str = "/etc/ramet/post-clone.d";
const TIMEOUT: Duration = Duration::from_secs(20);

pub fn list() -> Vec<PathBuf> {
    let mut hooks = sorted_entries(FOLDER);
    hooks.retain(|path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    });
    hooks
}

pub fn run(hook: &Path, launcher: &Launcher) -> io::Result<()> {
    let exec = Exec { argv: vec![hook.into()], user: Some("0".into()), ..Exec::default() };
    let exit = match launcher.start_on_console(&exec, None) {
        Ok(pid) => wait(pid)?,
        Err(exit) => exit,
    };
    if exit == Exit::Code(0) {
        return Ok(());
    }
    let why = exit.message().unwrap_or_else(|| format!("it ended with status {}", exit.code()));
    Err(io::Error::other(format!(
        "the hook {} failed: {why}; fix or remove it, and save the snapshot again",
        hook.display()
    )))
}

fn wait(pid: Pid) -> io::Result<Exit> {
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let timeout = Timespec::try_from(TIMEOUT).map_err(io::Error::other)?;
    retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&timeout)))?;
    if let Some((_, status)) = rustix::process::waitpid(Some(pid), WaitOptions::NOHANG)? {
        return Ok(children::exit_of(status));
    }
    children::kill(pid);
    Ok(Exit::TimedOut)
}
