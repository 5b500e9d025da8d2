//! What can go wrong while RAM is made, captured or rewound.

use std::io;

use crate::layout::LayoutError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error(transparent)]
    Snapshot(#[from] ramet_snapshot::Error),
    #[error("cannot {action}: {error}")]
    Host { action: &'static str, error: io::Error },
    #[error(
        "ondemand needs userfaultfd, which is not permitted here ({0}); get access to \
         /dev/userfaultfd (sudo setfacl -m u:$USER:rw /dev/userfaultfd), or restore in mmap mode"
    )]
    Userfaultfd(io::Error),
    #[error("{name} holds {found} pages, where the snapshot's memory has {expected}")]
    WrongSize { name: String, found: u64, expected: u64 },
    #[error("the snapshot's memory is too scattered to map")]
    Scattered,
}

/// For `map_err`: says what the host refused.
pub(crate) fn cannot<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |error| Error::Host { action, error: error.into() }
}

#[cfg(windows)]
pub(crate) fn unsupported(action: &'static str) -> Error {
    cannot(action)(io::Error::new(io::ErrorKind::Unsupported, "not on Windows"))
}
