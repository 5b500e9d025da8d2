//! Named folders that never change: filled out of sight, and published by one rename.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ramet_snapshot::Sections;
use rustix::fs::{CWD, RenameFlags};

use super::{Folder, names_in};
use crate::error::{Context, found};
use crate::local::failpoint;
use crate::name::Id;
use crate::{Error, ErrorKind, Name, Result};

pub const MANIFEST: &str = "manifest";

/// A locked folder under `tmp`, which goes when this does. If its owner dies, `gc` takes it.
#[derive(Debug)]
pub struct Staging(pub Folder);

impl Staging {
    pub fn new(home: &Path) -> Result<Self> {
        let path = home.join("tmp").join(Id::random().to_string());
        Folder::claim(path).map(Self).cannot(format_args!("make a folder in {}", home.display()))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.0.unlock();
        _ = destroy(&self.0.path);
    }
}

/// Tells an entry from any other that has had its name.
#[derive(Debug, PartialEq)]
pub struct Edition(u64, SystemTime);

impl Edition {
    pub fn of(manifest: io::Result<Metadata>) -> Option<Self> {
        manifest.and_then(|file| Ok(Self(file.ino(), file.modified()?))).ok()
    }
}

#[derive(Debug)]
pub struct Shelf {
    home: PathBuf,
    path: PathBuf,
    /// What one entry is called.
    noun: &'static str,
}

impl Shelf {
    pub fn new(home: &Path, noun: &'static str) -> Self {
        Self { home: home.into(), path: home.join(format!("{noun}s")), noun }
    }

    pub fn names(&self) -> Result<Vec<Name>> {
        let names = names_in(&self.path).cannot(format_args!("list {}", self.path.display()))?;
        Ok(names.into_iter().filter_map(|name| name.try_into().ok()).collect())
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.path_of(name).exists()
    }

    pub fn edition(&self, name: &Name) -> Option<Edition> {
        Edition::of(self.path_of(name).join(MANIFEST).metadata())
    }

    /// The entry's files stay for as long as the folder is held, even if it is removed.
    pub fn open(&self, name: &Name) -> Result<(Folder, Sections)> {
        let action = || format!("open {} {name}", self.noun);
        // A second try finds the entry that replaced the one we had opened.
        for _ in 0..2 {
            let Some(folder) = found(Folder::open(self.path_of(name))).cannot(action())? else {
                break;
            };
            folder.lock_shared().cannot(action())?;
            if let Some(sections) = read_manifest(&folder)? {
                return Ok((folder, sections));
            }
        }
        Err(self.missing(name))
    }

    /// Once this returns, the entry lasts through a power cut. What it replaced is left in `staging`,
    /// and dropping that waits for its readers: hold no VM's lock then, for they may want it.
    pub fn publish(&self, staging: &Staging, name: &Name, replace: bool) -> Result<()> {
        let action = || format!("publish {} {name}", self.noun);
        staging.0.names().and_then(|files| staging.0.sync(files)).cannot(action())?;
        std::fs::create_dir_all(&self.path).cannot(action())?;
        failpoint("synced");
        let (from, to) = (staging.0.path.clone(), self.path_of(name));
        let rename = |flags| rustix::fs::renameat_with(CWD, &from, CWD, &to, flags);
        match rename(RenameFlags::NOREPLACE) {
            Err(rustix::io::Errno::EXIST) if replace => {
                rename(RenameFlags::EXCHANGE).cannot(action())?
            }
            Err(rustix::io::Errno::EXIST) => return Err(self.taken(name)),
            other => other.cannot(action())?,
        }
        failpoint("published");
        let sync = |path: &Path| std::fs::File::open(path)?.sync_all();
        let synced = sync(&self.path).and_then(|()| sync(&self.home));
        staging.0.unlock();
        synced.cannot(action())
    }

    pub fn remove(&self, name: &Name) -> Result<()> {
        let action = || format!("remove {} {name}", self.noun);
        let grave = self.home.join("tmp").join(Id::random().to_string());
        std::fs::create_dir_all(self.home.join("tmp")).cannot(action())?;
        let moved = found(std::fs::rename(self.path_of(name), &grave)).cannot(action())?;
        moved.ok_or_else(|| self.missing(name))?;
        failpoint("unpublished");
        destroy(&grave).cannot(action())
    }

    pub fn taken(&self, name: &Name) -> Error {
        let advice = "choose another name, or pass --replace";
        Error::new(ErrorKind::Taken, format_args!("{} {name} already exists; {advice}", self.noun))
    }

    fn missing(&self, name: &Name) -> Error {
        let advice = "`ramet snapshot ls` lists them";
        Error::new(
            ErrorKind::NotFound,
            format_args!("there is no {} named {name}; {advice}", self.noun),
        )
    }

    fn path_of(&self, name: &Name) -> PathBuf {
        self.path.join(name.as_str())
    }
}

pub fn read_manifest(folder: &Folder) -> Result<Option<Sections>> {
    let read = || -> ramet_snapshot::Result<_> {
        let bytes = found(folder.read(MANIFEST, Sections::MAX_BYTES))?;
        bytes.map(|bytes| Sections::from_bytes(&bytes)).transpose()
    };
    read().cannot(format_args!("read {}/{MANIFEST}", folder.path.display()))
}

pub fn write_manifest(folder: &Folder, sections: &Sections) -> Result<()> {
    let write = || -> ramet_snapshot::Result<_> {
        Ok(folder.write_immutable(MANIFEST, &sections.to_bytes()?)?)
    };
    write().cannot("write the manifest")
}

/// Removes a folder, once those who were reading it have finished.
fn destroy(path: &Path) -> io::Result<()> {
    if let Some(folder) = found(Folder::open(path.into()))?
        && folder.lock()?
    {
        found(std::fs::remove_dir_all(path))?;
    }
    Ok(())
}
