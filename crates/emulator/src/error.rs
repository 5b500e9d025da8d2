//! What can go wrong with the emulated host, in words for its user.

use std::io;
use std::path::{Path, PathBuf};

use crate::version::VersionMismatch;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {source}", path.display())]
    File { action: &'static str, path: PathBuf, source: io::Error },
    /// `logs` has the last lines of the supervisor's log and of the console.
    #[error("the emulated host {failure}{logs}")]
    Host {
        #[source]
        failure: HostFailure,
        logs: String,
    },
    #[error(
        "the emulated host runs another build of Ramet, and is in use; \
         `ramet host stop` shuts it down, with its VMs"
    )]
    OtherBuildInUse,
    #[error(transparent)]
    Version(#[from] VersionMismatch),
    /// The agent's reason for not serving a request.
    #[error("in the emulated host: {0}")]
    Refused(String),
    #[error(transparent)]
    Guest(#[from] ramet_guest::Error),
}

/// Each completes a sentence that begins "the emulated host".
#[derive(Debug, thiserror::Error)]
pub enum HostFailure {
    #[error("did not start")]
    DidNotStart,
    #[error("did not answer: {0}")]
    ConnectionLost(#[source] io::Error),
    #[error("does not answer; `ramet host stop` ends it")]
    Unresponsive,
    #[error("does not end, even when killed")]
    DoesNotEnd,
}

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::File { action, path: path.to_owned(), source }
}
