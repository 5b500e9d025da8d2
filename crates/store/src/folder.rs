//! A folder held by descriptor, so that it stays the same one however it is renamed.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ramet_core::found;
use ramet_files::TemporaryFile;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};

use crate::error::{Context, Result};

#[derive(Debug)]
pub struct Folder {
    dir: File,
    /// Where it was opened.
    pub path: PathBuf,
}

impl Folder {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self { dir: rustix::fs::open(&path, flags, Mode::empty())?.into(), path })
    }

    /// The same folder, with a lock of its own.
    pub fn reopen(&self) -> io::Result<Self> {
        Ok(Self { dir: self.read_only(".")?, path: self.path.clone() })
    }

    /// Opens and locks the folder at `path`, making it if need be. A free lock on a folder
    /// therefore proves that whoever was filling it has died.
    pub fn claim(path: PathBuf) -> io::Result<Self> {
        loop {
            std::fs::create_dir_all(&path)?;
            if let Some(folder) = found(Self::open(path.clone()))?
                && folder.lock()?
            {
                return Ok(folder);
            }
        }
    }

    /// Waits for the exclusive lock. Returns false if the folder was moved or removed meanwhile.
    pub fn lock(&self) -> io::Result<bool> {
        self.dir.lock()?;
        self.is_in_place()
    }

    /// Returns false if someone holds the lock, or the folder was moved or removed.
    pub fn try_lock(&self) -> io::Result<bool> {
        Ok(self.dir.try_lock().is_ok() && self.is_in_place()?)
    }

    /// Returns false if someone holds the exclusive lock, or the folder was moved or removed.
    pub fn try_lock_shared(&self) -> io::Result<bool> {
        Ok(self.dir.try_lock_shared().is_ok() && self.is_in_place()?)
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self) -> io::Result<bool> {
        let Some(there) = found(self.path.metadata())? else { return Ok(false) };
        let ours = self.dir.metadata()?;
        Ok((there.dev(), there.ino()) == (ours.dev(), ours.ino()))
    }

    /// Fails with [`io::ErrorKind::AlreadyExists`] if anything is at `path`.
    pub fn move_to(&mut self, path: PathBuf) -> io::Result<()> {
        rustix::fs::renameat_with(CWD, &self.path, CWD, &path, RenameFlags::NOREPLACE)?;
        self.path = path;
        Ok(())
    }

    pub fn as_file(&self) -> &File {
        &self.dir
    }

    pub fn lock_shared(&self) -> io::Result<()> {
        self.dir.lock_shared()
    }

    pub fn unlock(&self) {
        _ = self.dir.unlock();
    }

    pub fn read_only(&self, name: &str) -> io::Result<File> {
        self.open_file(name, OFlags::RDONLY, Mode::empty())
    }

    /// Opens a file for reading and writing, making it if need be.
    pub fn writable(&self, name: &str, extra: OFlags) -> io::Result<File> {
        self.open_file(name, OFlags::RDWR | OFlags::CREATE | extra, Mode::RUSR | Mode::WUSR)
    }

    /// Opens a file for reading and writing, and fails if it is missing.
    pub fn existing(&self, name: &str) -> io::Result<File> {
        self.open_file(name, OFlags::RDWR, Mode::empty())
    }

    /// Opens a file for appending, and fails if it is missing.
    pub fn appendable(&self, name: &str) -> io::Result<File> {
        self.open_file(name, OFlags::WRONLY | OFlags::APPEND, Mode::empty())
    }

    pub fn contains(&self, name: &str) -> io::Result<bool> {
        let stat = rustix::fs::statat(&self.dir, name, AtFlags::SYMLINK_NOFOLLOW);
        Ok(found(stat.map_err(Into::into))?.is_some())
    }

    /// A new file that only the returned descriptor can write.
    pub fn immutable(&self, name: &str) -> io::Result<File> {
        self.open_file(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, Mode::RUSR)
    }

    /// A file with no name, on this folder's file system.
    pub fn scratch(&self) -> io::Result<File> {
        tempfile::tempfile_in(self.short_path(""))
    }

    /// A read-only file that is to be filled, and then given to [`Self::publish`].
    pub fn draft(&self) -> io::Result<TemporaryFile> {
        TemporaryFile::new_in(self.dir.as_fd(), Mode::RUSR)
    }

    /// Gives a draft a name, in place of any file that has it.
    pub fn publish(&self, draft: &TemporaryFile, name: &str) -> io::Result<()> {
        // With the name free, a file that has none gets it in one step.
        self.remove_file(name)?;
        draft.persist(self.dir.as_fd(), name.as_ref())
    }

    /// Reads at most `limit` bytes.
    pub fn read(&self, name: &str, limit: usize) -> io::Result<Vec<u8>> {
        let file = self.read_only(name)?;
        let size = usize::try_from(file.metadata()?.len()).unwrap_or(limit).min(limit);
        let mut bytes = Vec::with_capacity(size);
        file.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn write_immutable(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.immutable(name)?.write_all(bytes)
    }

    /// Hard-links a file of `other`. Files with the same name have the same contents.
    pub fn link_from(&self, other: &Self, name: &str) -> io::Result<()> {
        tolerate_existing(rustix::fs::linkat(&other.dir, name, &self.dir, name, AtFlags::empty()))
    }

    /// Hard-links these layer files of `other`.
    pub fn link_layers(&self, other: &Self, names: impl Iterator<Item = String>) -> Result<()> {
        for name in names {
            let action = format_args!("link {}/{name}", other.path.display());
            self.link_from(other, &name).cannot(action)?;
        }
        Ok(())
    }

    /// Gives a file a second name in this folder.
    pub fn link_as(&self, name: &str, other_name: &str) -> io::Result<()> {
        Ok(rustix::fs::linkat(&self.dir, name, &self.dir, other_name, AtFlags::empty())?)
    }

    /// A file that is not there is no error.
    pub fn remove_file(&self, name: &str) -> io::Result<()> {
        found(rustix::fs::unlinkat(&self.dir, name, AtFlags::empty()).map_err(Into::into)).map(drop)
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        names_in(&self.short_path(""))
    }

    /// Makes `files`, and the folder's list of names, last through a power cut.
    pub fn sync<S: AsRef<str>>(&self, files: impl IntoIterator<Item = S>) -> io::Result<()> {
        self.sync_files(files)?;
        self.dir.sync_all()
    }

    pub fn sync_files<S: AsRef<str>>(&self, files: impl IntoIterator<Item = S>) -> io::Result<()> {
        files.into_iter().try_for_each(|name| self.read_only(name.as_ref())?.sync_all())
    }

    /// A path that fits a socket address, however deep the folder is.
    pub fn short_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd()).into()
    }

    fn open_file(&self, name: &str, flags: OFlags, mode: Mode) -> io::Result<File> {
        Ok(rustix::fs::openat(&self.dir, name, flags | OFlags::CLOEXEC, mode)?.into())
    }
}

impl Drop for Folder {
    /// A child that another thread is starting shares the descriptor until its `exec`.
    fn drop(&mut self) {
        self.unlock();
    }
}

fn tolerate_existing(result: rustix::io::Result<()>) -> io::Result<()> {
    if result == Err(rustix::io::Errno::EXIST) { Ok(()) } else { Ok(result?) }
}

/// The names in a folder, in order. A folder that is not there has none.
pub fn names_in(path: &Path) -> io::Result<Vec<String>> {
    let entries = found(std::fs::read_dir(path))?.into_iter().flatten();
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}
