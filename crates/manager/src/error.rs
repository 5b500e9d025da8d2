//! The one error type of the API. It crosses to and from the emulated host, so it is plain data.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// The result of any call.
pub type Result<T> = std::result::Result<T, Error>;

/// What failed, on what, and what to do about it.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no such VM, snapshot or image.
    NotFound,
    /// The name is in use.
    Taken,
    /// An argument is wrong, or past a limit.
    Invalid,
    /// The VM's state does not allow it.
    WrongState,
    /// The host or the guest failed.
    Failed,
}

impl Error {
    /// Which kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// Adds to the message.
    pub(crate) fn with(self, more: impl Display) -> Self {
        Self::new(self.kind, format_args!("{self}{more}"))
    }
}

pub(crate) trait Context<T> {
    /// Turns any failure into "cannot `action`: cause".
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::failed(format_args!("cannot {action}: {cause}")))
    }
}

/// Turns "not found" into `None`.
pub(crate) fn found<T>(result: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
