//! What the server keeps in the home folder: its key, and a file for each sandbox and snapshot.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use ramet_manager::Config;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::secret::Secret;
use crate::{Error, Result, log};

pub struct Store {
    pub key: Secret,
    pub sandboxes: Shelf,
    pub snapshots: Shelf,
    /// Two servers would each miss the other's sandboxes, and their limits.
    pub lock: File,
}

/// A folder of JSON files, each named by an id that the server made.
pub struct Shelf(PathBuf);

impl Store {
    pub fn open(config: &Config) -> Result<Self> {
        let root = config.home.join("serve");
        // Each host has VMs of its own.
        let own = root.join(config.host.to_string());
        let shelf = |name| {
            let folder = own.join(name);
            fs::create_dir_all(&folder).map_err(failure("make", &folder)).map(|()| Shelf(folder))
        };
        let (sandboxes, snapshots) = (shelf("sandboxes")?, shelf("snapshots")?);
        let lock = File::open(&root).map_err(failure("open", &root))?;
        lock.try_lock().map_err(|_| {
            Error::conflict(format_args!(
                "another `ramet serve` is using {}; stop it, or set another RAMET_HOME",
                config.home.display()
            ))
        })?;
        Ok(Self { key: key(&root.join("api-key"))?, sandboxes, snapshots, lock })
    }
}

fn key(path: &Path) -> Result<Secret> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let key = Secret::random();
            replace(path, format!("{}\n", key.reveal()).as_bytes(), true).map(|()| key)
        }
        text => Secret::stored(text.map_err(failure("read", path))?.trim()).ok_or_else(|| {
            Error::invalid(format_args!(
                "{} must hold at least 16 letters, digits, `_` or `-`; remove it to get a new key",
                path.display()
            ))
        }),
    }
}

impl Shelf {
    /// A record that is `lasting` survives a power cut. That of a running VM need not: the VM won't.
    pub fn put(&self, id: &str, record: &impl Serialize, lasting: bool) -> Result<()> {
        replace(&self.0.join(id), &serde_json::to_vec(record).map_err(Error::failed)?, lasting)
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        let path = self.0.join(id);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.map_err(failure("remove", &path)),
        }
    }

    pub fn load<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut records = Vec::new();
        for file in self.0.read_dir().map_err(failure("list", &self.0))? {
            let (name, path) = file.map(|file| (file.file_name(), file.path()))?;
            if name.as_encoded_bytes().starts_with(b".") {
                // Half written, by a server that was killed.
                fs::remove_file(&path).map_err(failure("remove", &path))?;
                continue;
            }
            match serde_json::from_slice(&fs::read(&path).map_err(failure("read", &path))?) {
                Ok(record) => records.push(record),
                Err(why) => {
                    log::event("damaged", json!({ "file": path, "error": why.to_string() }))
                }
            }
        }
        Ok(records)
    }
}

/// The file has mode 0600, and is whole or absent.
fn replace(path: &Path, bytes: &[u8], lasting: bool) -> Result<()> {
    let write = || {
        let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        if lasting {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        if lasting { File::open(folder)?.sync_all() } else { Ok(()) }
    };
    write().map_err(failure("write", path))
}

fn failure(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |why| Error::failed(format_args!("cannot {verb} {}: {why}", path.display()))
}
