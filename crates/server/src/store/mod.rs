//! What the server keeps in the home folder: its key, and a file for each sandbox and snapshot.

mod convert;
mod file;
mod folder;
mod v1;
mod v2;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

pub use file::Durability;
use file::{cannot, replace};
pub use folder::RecordFolder;
use ramet_manager::Config;

use crate::error::{Error, Result};
use crate::record::{Record, Snapshot};
use crate::secret::Secret;

pub struct Store {
    pub key: Secret,
    pub sandboxes: RecordFolder<Record>,
    pub snapshots: RecordFolder<Snapshot>,
    /// Two servers would each miss the other's sandboxes, and their limits.
    pub lock: File,
}

impl Store {
    pub fn open(config: &Config) -> Result<Self> {
        let root = config.home.join("serve");
        // Each host has VMs of its own.
        let of_host = root.join(config.host.to_string());
        let sandboxes = RecordFolder::open(of_host.join("sandboxes"))?;
        let snapshots = RecordFolder::open(of_host.join("snapshots"))?;
        let lock = File::open(&root).map_err(cannot("open", &root))?;
        lock.try_lock().map_err(|_| {
            Error::conflict(format_args!(
                "another `ramet serve` is using {}; stop it, or set another RAMET_HOME",
                config.home.display()
            ))
        })?;
        Ok(Self { key: load_or_make_key(&root.join("api-key"))?, sandboxes, snapshots, lock })
    }
}

fn load_or_make_key(path: &Path) -> Result<Secret> {
    match fs::read(path) {
        Ok(bytes) => {
            if let Some(key) = Secret::parse(String::from_utf8_lossy(&bytes).trim()) {
                return Ok(key);
            }
            let kept = path.with_extension("damaged");
            fs::rename(path, &kept).map_err(cannot("move", path))?;
            let error = "a key is at least 16 letters, digits, `_` or `-`; a new one was made";
            tracing::warn!(event = "damaged", file = %kept.display(), error);
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(cannot("read", path)(error)),
    }
    let key = Secret::random();
    replace(path, format!("{}\n", key.reveal()).as_bytes(), Durability::Synced)?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_key_is_kept_aside_and_replaced_once() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("api-key");
        fs::write(&path, b"e2b_\xff").unwrap();
        let key = load_or_make_key(&path).unwrap();
        assert_eq!(load_or_make_key(&path).unwrap().reveal(), key.reveal());
        assert_eq!(fs::read(path.with_extension("damaged")).unwrap(), b"e2b_\xff");
    }
}
