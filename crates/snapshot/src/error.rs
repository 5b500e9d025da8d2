//! Why stored data cannot be read or written.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Damaged(String),
    #[error("{what} has format version {found}, and this Ramet reads {known}; upgrade Ramet")]
    Version { what: &'static str, found: u32, known: u32 },
    #[error("{name}: {error}")]
    InFile { name: String, error: Box<Error> },
}

impl Error {
    /// Whether the stored bytes are wrong, as opposed to too new or out of reach for now.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Damaged(_) => true,
            Self::InFile { error, .. } => error.is_damage(),
            Self::Io(_) | Self::Version { .. } => false,
        }
    }

    pub fn in_file(self, name: impl ToString) -> Self {
        Self::InFile { name: name.to_string(), error: Box::new(self) }
    }
}

pub(crate) fn damaged(what: impl Into<String>) -> Error {
    Error::Damaged(what.into())
}
