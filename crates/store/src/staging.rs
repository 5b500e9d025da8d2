//! The `tmp` folder, where entries are filled before they are published, and go to be deleted.

use std::io;
use std::path::{Path, PathBuf};

use ramet_core::{Id, Name, found};

use crate::error::{Context, Result};
use crate::folder::Folder;

/// All that Ramet makes in `tmp` has a name that starts so, which is how `gc` knows it.
pub(crate) const PREFIX: &str = "ramet-";

#[derive(Clone, Debug)]
pub struct TemporaryFolders {
    pub(crate) path: PathBuf,
}

impl TemporaryFolders {
    pub fn new(home: &Path) -> Self {
        Self { path: home.join("tmp") }
    }

    /// A new, empty folder.
    pub fn stage(&self) -> Result<Staging> {
        self.claim(Id::random()).map(|folder| Staging { folder })
    }

    /// Waits until no other process is building what `name` stands for, and keeps them waiting.
    pub fn take_turn(&self, name: &Name) -> Result<Staging> {
        let folder = Folder::claim(self.path.join(format!("{PREFIX}lock{name}")));
        Ok(Staging { folder: folder.cannot("take a lock")? })
    }

    /// A new, locked folder that the caller moves or removes. If the caller dies, `gc` takes it.
    pub fn claim(&self, id: Id) -> Result<Folder> {
        Folder::claim(self.path_of(id))
            .cannot(format_args!("make a folder in {}", self.path.display()))
    }

    pub fn path_of(&self, id: Id) -> PathBuf {
        self.path.join(format!("{PREFIX}{id}"))
    }

    /// Moves a file or a folder here, and returns where it is now. From then on it is provably
    /// unwanted, so `gc` finishes its deletion if the caller dies.
    pub fn set_aside(&self, path: &Path) -> io::Result<PathBuf> {
        let aside = self.path_of(Id::random());
        let mut moved = std::fs::rename(path, &aside);
        if moved.is_err() && !self.path.exists() {
            moved =
                std::fs::create_dir_all(&self.path).and_then(|()| std::fs::rename(path, &aside));
        }
        match moved {
            // A full disk must not stop a removal.
            Err(error) if is_out_of_room(&error) => Ok(path.into()),
            // Nor may overlayfs, which cannot move a folder that came with a container's image.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => Ok(path.into()),
            other => other.map(|()| aside),
        }
    }
}

fn is_out_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// A locked folder under `tmp`, which goes when this does. If its owner dies, `gc` takes it.
#[derive(Debug)]
pub struct Staging {
    pub folder: Folder,
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.folder.unlock();
        _ = delete_when_unused(&self.folder.path);
    }
}

/// Deletes a folder once those who were reading it have finished, or else whatever is at `path`.
pub(crate) fn delete_when_unused(path: &Path) -> io::Result<()> {
    let Some(entry) = found(path.symlink_metadata())? else { return Ok(()) };
    if !entry.is_dir() {
        return found(std::fs::remove_file(path)).map(drop);
    }
    if let Some(folder) = found(Folder::open(path.into()))?
        && folder.lock()?
    {
        found(std::fs::remove_dir_all(path))?;
    }
    Ok(())
}
