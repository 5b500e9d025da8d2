//! A folder of JSON files, one for each record, named by its id.
//!
//! From version 2, a file holds `version`, `record`, and the `sha256` of the record as compact JSON
//! with sorted keys. A version 1 file holds the record alone.

use std::fs;
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::convert::Stored;
use super::file::{Durability, cannot, is_temporary, replace};
use crate::error::{Error, Result};
use crate::secret::{hex, is_id};

const VERSION: u64 = 2;

pub struct RecordFolder<T> {
    path: PathBuf,
    kind: PhantomData<T>,
}

pub struct Loaded<T> {
    pub records: Vec<T>,
    /// The ids of the records that cannot be read. Their files stay.
    pub damaged: Vec<String>,
}

impl<T: Stored> RecordFolder<T> {
    pub fn open(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(&path).map_err(cannot("make", &path))?;
        Ok(Self { path, kind: PhantomData })
    }

    pub fn put(&self, record: &T, durability: Durability) -> Result<()> {
        let mut body = serde_json::to_value(record.to_v2()).map_err(Error::failed)?;
        let file = json!({ "version": VERSION, "sha256": checksum(&mut body), "record": body });
        replace(&self.path.join(record.id()), file.to_string().as_bytes(), durability)
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        let path = self.path.join(id);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.map_err(cannot("remove", &path)),
        }
    }

    /// Reports whatever it cannot read, and goes on.
    pub fn load(&self) -> Result<Loaded<T>> {
        let mut loaded = Loaded { records: Vec::new(), damaged: Vec::new() };
        for entry in self.path.read_dir().map_err(cannot("list", &self.path))? {
            let entry = entry.map_err(cannot("list", &self.path))?;
            let path = entry.path();
            let name = entry.file_name().to_string_lossy().into_owned();
            if is_temporary(&name) && fs::remove_file(&path).is_ok() {
                continue;
            }
            match Self::read(&path, &name) {
                Ok(record) => loaded.records.push(record),
                Err(error) => {
                    tracing::warn!(event = "damaged", file = %path.display(), %error);
                    if is_id(&name) {
                        loaded.damaged.push(name);
                    }
                }
            }
        }
        Ok(loaded)
    }

    fn read(path: &Path, name: &str) -> Result<T> {
        if !is_id(name) || !path.is_file() {
            return Err(Error::failed("the server did not make it"));
        }
        let record = Self::decode(&fs::read(path)?)?;
        if record.id() != name {
            return Err(Error::failed("it holds the record of another id"));
        }
        Ok(record)
    }

    fn decode(bytes: &[u8]) -> Result<T> {
        let mut file: Value = serde_json::from_slice(bytes).map_err(Error::failed)?;
        let stored = match file.get("version") {
            None => serde_json::from_value::<T::V1>(file).map_err(Error::failed)?.into(),
            Some(version) if *version == VERSION => {
                let mut body = file["record"].take();
                if file["sha256"] != checksum(&mut body) {
                    return Err(Error::failed("it does not match its checksum"));
                }
                serde_json::from_value(body).map_err(Error::failed)?
            }
            Some(version) => {
                return Err(Error::failed(format_args!(
                    "it has format version {version}, and this Ramet reads up to {VERSION}; \
                     upgrade Ramet"
                )));
            }
        };
        T::from_v2(stored)
    }
}

fn checksum(body: &mut Value) -> String {
    body.sort_all_objects();
    hex(&Sha256::digest(body.to_string()))
}

#[cfg(test)]
mod tests {
    use ramet_net::Policy;

    use super::*;
    use crate::record::{Keep, Record, Snapshot};

    const SANDBOX_V1: &str = include_str!("../../tests/stored/sandbox-v1.json");
    const SNAPSHOT_V1: &str = include_str!("../../tests/stored/snapshot-v1.json");

    /// A folder that holds `text` under the id that it has.
    fn folder_with<T: Stored>(text: &str) -> (tempfile::TempDir, RecordFolder<T>, PathBuf) {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join(RecordFolder::<T>::decode(text.as_bytes()).unwrap().id());
        fs::write(&path, text).unwrap();
        let folder = RecordFolder::open(root.path().into()).unwrap();
        (root, folder, path)
    }

    #[test]
    fn a_version_1_sandbox_opens_and_is_the_same_once_it_is_stored_again() {
        let (_root, folder, _) = folder_with::<Record>(SANDBOX_V1);
        let stored: Value = serde_json::from_str(SANDBOX_V1).unwrap();
        for _ in 0..2 {
            let record = folder.load().unwrap().records.remove(0);
            assert_eq!(record.token.reveal(), stored["token"]);
            assert_eq!(json!(record.paused_at), stored["deadline"]);
            assert_eq!(record.spec.created_from, record.spec.template);
            assert_eq!(record.spec.template.env["A"], "1");
            assert_eq!(record.spec.pause_on_timeout, Some(Keep::Everything));
            assert_eq!(json!(record.spec.network), stored["spec"]["network"]);
            assert!(matches!(record.spec.policy, Some(Policy::Except { .. })));
            assert_eq!(json!(record.spec.policy), stored["spec"]["policy"]);
            folder.put(&record, Durability::Unsynced).unwrap();
        }
    }

    #[test]
    fn a_version_1_snapshot_opens() {
        let (_root, folder, _) = folder_with::<Snapshot>(SNAPSHOT_V1);
        assert_eq!(folder.load().unwrap().records[0].name.as_deref(), Some("mine"));
    }

    #[test]
    fn a_flipped_bit_anywhere_is_damage_and_the_file_stays() {
        let (_root, folder, path) = folder_with::<Record>(SANDBOX_V1);
        folder.put(&folder.load().unwrap().records[0], Durability::Unsynced).unwrap();
        let whole = fs::read(&path).unwrap();
        for index in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[index] ^= 1 << (index % 8);
            fs::write(&path, bytes).unwrap();
            let loaded = folder.load().unwrap();
            assert!(loaded.records.is_empty() && loaded.damaged.len() == 1, "byte {index}");
        }
    }

    #[test]
    fn only_the_servers_own_temporary_files_are_removed() {
        let (root, folder, _) = folder_with::<Record>(SANDBOX_V1);
        for name in [".tmpAb12Cd", ".gitignore", "README"] {
            fs::write(root.path().join(name), "").unwrap();
        }
        fs::create_dir(root.path().join("notes")).unwrap();
        let loaded = folder.load().unwrap();
        assert_eq!((loaded.records.len(), loaded.damaged.len()), (1, 0));
        assert!(!root.path().join(".tmpAb12Cd").exists());
        assert_eq!(root.path().read_dir().unwrap().count(), 4);
    }
}
