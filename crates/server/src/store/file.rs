//! Replaces a file whole or not at all.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::error::{Error, Result};

const TEMPORARY_PREFIX: &str = ".tmp";
const TEMPORARY_RANDOM_CHARS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// It survives a power cut.
    Synced,
    /// Enough for the record of a running VM, which would not survive one either.
    Unsynced,
}

/// The file gets mode 0600.
pub fn replace(path: &Path, bytes: &[u8], durability: Durability) -> Result<()> {
    let write = || {
        let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
        let mut file = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .rand_bytes(TEMPORARY_RANDOM_CHARS)
            .tempfile_in(folder)?;
        file.write_all(bytes)?;
        if durability == Durability::Synced {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        if durability == Durability::Synced {
            File::open(folder)?.sync_all()?;
        }
        Ok(())
    };
    write().map_err(cannot("write", path))
}

/// Whether [`replace`] leaves a file of this name behind if the process is killed.
pub fn is_temporary(name: &str) -> bool {
    name.strip_prefix(TEMPORARY_PREFIX).is_some_and(|rest| {
        rest.len() == TEMPORARY_RANDOM_CHARS && rest.chars().all(|c| c.is_ascii_alphanumeric())
    })
}

pub fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |why| Error::failed(format_args!("cannot {verb} {}: {why}", path.display()))
}
