//! A folder of named entries that never change: each is filled out of sight, and published by one
//! rename. Snapshots are one collection, and the disks of images another.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ramet_core::{Name, failpoint, found};
use ramet_snapshot::Sections;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::folder::{Folder, names_in};
use crate::manifest::MANIFEST;
use crate::snapshot::{read_manifest, require_manifest};
use crate::staging::{Staging, TemporaryFolders, delete_when_unused};

/// What to do about an entry that already has the name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum IfTaken {
    Refuse,
    Replace,
}

/// Tells an entry from any other that has had its name.
#[derive(Debug, PartialEq)]
pub struct Edition {
    inode: u64,
    modified: SystemTime,
}

impl Edition {
    /// Of the entry whose folder this is.
    pub fn of(folder: &Folder) -> Option<Self> {
        Self::of_manifest(folder.read_only(MANIFEST).and_then(|file| file.metadata()))
    }

    fn of_manifest(manifest: io::Result<Metadata>) -> Option<Self> {
        let manifest = manifest.ok()?;
        Some(Self { inode: manifest.ino(), modified: manifest.modified().ok()? })
    }
}

#[derive(Debug)]
pub struct Collection {
    pub(crate) path: PathBuf,
    temporary: TemporaryFolders,
    /// What one entry is called.
    noun: &'static str,
}

impl Collection {
    pub(crate) fn new(home: &Path, noun: &'static str) -> Self {
        Self { path: home.join(format!("{noun}s")), temporary: TemporaryFolders::new(home), noun }
    }

    pub fn names(&self) -> Result<Vec<Name>> {
        let names = names_in(&self.path).cannot(format_args!("list {}", self.path.display()))?;
        Ok(names.into_iter().filter_map(|name| name.try_into().ok()).collect())
    }

    /// The names that Ramet made for itself with this `kind`.
    pub fn internal_names(&self, kind: &str) -> Result<Vec<Name>> {
        let mut names = self.names()?;
        names.retain(|name| name.internal_kind() == Some(kind));
        Ok(names)
    }

    pub fn edition(&self, name: &Name) -> Option<Edition> {
        Edition::of_manifest(self.path_of(name).join(MANIFEST).metadata())
    }

    /// Refuses early what [`Self::publish`] would refuse at the end.
    pub fn check_name(&self, name: &Name, if_taken: IfTaken) -> Result<()> {
        if if_taken == IfTaken::Refuse && self.path_of(name).symlink_metadata().is_ok() {
            return Err(self.taken(name));
        }
        Ok(())
    }

    /// The entry's files stay for as long as the folder is held, even if it is removed.
    pub(crate) fn open(&self, name: &Name) -> Result<(Folder, Sections)> {
        let action = || format!("open {}", self.path_of(name).display());
        loop {
            let folder = found(Folder::open(self.path_of(name))).cannot(action())?;
            let folder = folder.ok_or_else(|| self.missing(name))?;
            folder.lock_shared().cannot(action())?;
            if let Some(sections) = read_manifest(&folder)? {
                return Ok((folder, sections));
            }
            // Otherwise it was removed or replaced while we waited, and the next try finds out which.
            if folder.is_in_place().cannot(action())? {
                return require_manifest(&folder).map(|sections| (folder, sections));
            }
        }
    }

    /// Once this returns, the entry lasts through a power cut. What it replaced is left in `staging`,
    /// and dropping that waits for its readers: hold no VM's lock then, for they may want it.
    pub fn publish(&self, staging: &Staging, name: &Name, if_taken: IfTaken) -> Result<()> {
        let action = || format!("publish {} {name}", self.noun);
        let folder = &staging.folder;
        folder.names().and_then(|files| folder.sync(files)).cannot(action())?;
        std::fs::create_dir_all(&self.path).cannot(action())?;
        failpoint("synced");
        let target = self.path_of(name);
        let rename = |flags| rustix::fs::renameat_with(CWD, &folder.path, CWD, &target, flags);
        loop {
            match (rename(RenameFlags::NOREPLACE), if_taken) {
                (Err(Errno::EXIST), IfTaken::Refuse) => return Err(self.taken(name)),
                (Err(Errno::EXIST), IfTaken::Replace) => match rename(RenameFlags::EXCHANGE) {
                    // What had the name was removed just now.
                    Err(Errno::NOENT) => {}
                    exchanged => break exchanged.map_err(io::Error::from).cannot(action())?,
                },
                (renamed, _) => break renamed.map_err(io::Error::from).cannot(action())?,
            }
        }
        failpoint("published");
        let home = self.path.parent().expect("it is in the home folder");
        let synced = [&self.path, home].iter().try_for_each(|path| File::open(path)?.sync_all());
        folder.unlock();
        synced.cannot(action())
    }

    /// Removes an entry, sound or damaged.
    pub fn remove(&self, name: &Name) -> Result<()> {
        let action = || format!("remove {} {name}", self.noun);
        let aside = found(self.temporary.set_aside(&self.path_of(name))).cannot(action())?;
        let aside = aside.ok_or_else(|| self.missing(name))?;
        failpoint("unpublished");
        delete_when_unused(&aside).cannot(action())
    }

    /// Like [`Self::remove`], where someone else may be removing it too.
    pub fn remove_if_there(&self, name: &Name) -> Result<()> {
        match self.remove(name) {
            Err(Error::NotFound { .. }) => Ok(()),
            other => other,
        }
    }

    fn taken(&self, name: &Name) -> Error {
        Error::Taken { noun: self.noun, name: name.clone() }
    }

    fn missing(&self, name: &Name) -> Error {
        Error::NotFound { noun: self.noun, name: name.clone() }
    }

    fn path_of(&self, name: &Name) -> PathBuf {
        self.path.join(name.as_str())
    }
}
