//! Why a process could not be started.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {}", binary.display())]
    Binary { binary: PathBuf, source: io::Error },
    #[error("cannot reach the spawner process")]
    Spawner(#[source] io::Error),
    #[error("cannot fork")]
    Fork(#[source] io::Error),
    #[error("cannot enter the delegated cgroup through systemd-run --user")]
    Systemd(#[source] io::Error),
}

impl Error {
    /// Whether the process could have been started, had it not been for its cgroup.
    pub fn is_cgroup_out_of_reach(&self) -> bool {
        match self {
            Self::Systemd(_) => true,
            Self::Fork(error) => error.kind() == io::ErrorKind::PermissionDenied,
            _ => false,
        }
    }
}
