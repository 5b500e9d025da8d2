//! Why something cannot be stored, or read back.

use std::fmt::Display;

use ramet_core::{Advice, ErrorKind, Name};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no {noun} named {name}")]
    NotFound { noun: &'static str, name: Name },
    #[error("{noun} {name} already exists")]
    Taken { noun: &'static str, name: Name },
    /// What was imported breaks a rule, or needs another host.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {action}")]
    Data { action: String, source: ramet_snapshot::Error },
}

impl From<Error> for ramet_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound { .. } => {
                Self::new(ErrorKind::NotFound, error).advise(Advice::ListSnapshots)
            }
            Error::Taken { .. } => {
                Self::new(ErrorKind::Taken, error).advise(Advice::RenameOrReplace)
            }
            Error::Invalid(_) => Self::invalid(error),
            Error::Data { .. } => Self::from_source(ErrorKind::Failed, error),
        }
    }
}

pub(crate) trait Context<T> {
    /// Says what was being done when a read or a write failed.
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<ramet_snapshot::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|source| Error::Data { action: action.to_string(), source: source.into() })
    }
}
