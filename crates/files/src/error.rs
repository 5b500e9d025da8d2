//! The errors of this crate. They travel inside [`io::Error`]s, since all of its work is on streams.

use std::io;
use std::path::{Path, PathBuf};

/// The path is quoted and escaped, since a guest may have chosen it.
#[derive(Debug, thiserror::Error)]
#[error("{path:?}: {source}")]
struct PathError {
    path: PathBuf,
    source: io::Error,
}

/// Names the path that an error is about, and keeps its kind.
pub(crate) fn with_path<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let source = error.into();
        io::Error::new(source.kind(), PathError { path: path.to_owned(), source })
    }
}

/// An archive, or its destination, breaks a rule.
pub(crate) fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
