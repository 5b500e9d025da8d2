//! The kernels and initrds that VMs boot from. Beside each is a file with its hash.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ramet_core::{Name, found};

use crate::checked::CheckedLayers;
use crate::error::{Context, Result};
use crate::folder::Folder;

#[derive(Debug)]
pub struct BootFileStore {
    pub(crate) path: PathBuf,
    checked: CheckedLayers,
}

impl BootFileStore {
    pub(crate) fn new(home: &Path) -> Self {
        Self { path: home.join("blobs"), checked: CheckedLayers::new(home) }
    }

    pub fn open(&self, name: &Name) -> Result<File> {
        let path = self.path.join(name.as_str());
        let file = File::open(&path)
            .cannot("find the kernel that this VM booted, which archives do not carry")?;
        self.check(name, &file).cannot(format_args!("boot from {}", path.display()))?;
        Ok(file)
    }

    /// Whether it is there and sound. Also marks it as wanted, so that `gc` leaves it until a VM
    /// names it.
    pub fn contains(&self, name: &Name) -> bool {
        let mark = || File::open(self.path.join(hash_file(name)))?.set_modified(SystemTime::now());
        mark().is_ok() && self.open(name).is_ok()
    }

    pub fn put(&self, name: &Name, size: u64, input: &mut dyn Read) -> Result<()> {
        let mut put = || {
            std::fs::create_dir_all(&self.path)?;
            let folder = Folder::open(self.path.clone())?;
            let mut draft = folder.draft()?;
            if io::copy(&mut input.take(size), &mut draft.file)? != size {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof));
            }
            let mut hash = folder.draft()?;
            hash.file.write_all(hash_of(&draft.file)?.as_bytes())?;
            draft.file.sync_all()?;
            hash.file.sync_all()?;

            // Another command may be storing the same file, and about to boot from its copy.
            folder.lock()?;
            folder.publish(&hash, &hash_file(name))?;
            if self.open(name).is_ok() {
                return Ok(());
            }
            self.checked.insert_new(&draft.file)?;
            folder.publish(&draft, name.as_str())
        };
        put().cannot("store the kernel")
    }

    /// How long ago it was stored, or last marked as wanted.
    pub(crate) fn age(&self, name: &Name) -> Option<Duration> {
        let status = self.path.join(hash_file(name)).metadata();
        let status = status.or_else(|_| self.path.join(name.as_str()).metadata()).ok()?;
        status.modified().ok()?.elapsed().ok()
    }

    pub(crate) fn remove(&self, name: &Name) -> io::Result<()> {
        found(std::fs::remove_file(self.path.join(hash_file(name))))?;
        found(std::fs::remove_file(self.path.join(name.as_str()))).map(drop)
    }

    /// The first release stored no hash, so its files pass.
    fn check(&self, name: &Name, file: &File) -> io::Result<()> {
        let stamp = self.checked.stamp(file)?;
        if self.checked.contains(stamp) {
            return Ok(());
        }
        let Some(expected) = found(std::fs::read(self.path.join(hash_file(name))))? else {
            return Ok(());
        };
        if hash_of(file)? != expected[..] {
            return Err(io::Error::other("it does not match its checksum"));
        }
        self.checked.insert(stamp);
        Ok(())
    }
}

fn hash_file(name: &Name) -> String {
    format!("{name}.blake3")
}

/// Leaves the file's position at its start.
fn hash_of(mut file: &File) -> io::Result<blake3::Hash> {
    file.rewind()?;
    let hash = blake3::Hasher::new().update_reader(file)?.finalize();
    file.rewind()?;
    Ok(hash)
}
