//! Files that are not ready to be seen, and that vanish unless they are given a name.

use std::ffi::OsStr;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

const PREFIX: &str = ".ramet-partial-";

/// Whether `name` is one that a file has for a moment, on its way to replacing another.
pub fn is_temporary_name(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PREFIX.as_bytes())
}

/// An unused name in a folder. Whatever has that name when this is dropped is removed.
pub(crate) struct TemporaryName {
    folder: OwnedFd,
    name: PathBuf,
}

impl TemporaryName {
    pub fn new(folder: BorrowedFd) -> io::Result<Self> {
        let random = RandomState::new().hash_one(std::process::id());
        let name = format!("{PREFIX}{random:016x}").into();
        Ok(Self { folder: folder.try_clone_to_owned()?, name })
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    /// Replaces `target`, in the same folder, in one step.
    pub fn rename_to(&self, target: &Path) -> rustix::io::Result<()> {
        fs::renameat(&self.folder, &self.name, &self.folder, target)
    }
}

impl Drop for TemporaryName {
    fn drop(&mut self) {
        _ = fs::unlinkat(&self.folder, &self.name, AtFlags::empty());
    }
}

/// Where the file system allows, it has no name at all, so that not even `kill -9` leaves it behind.
/// The agent ends an interrupted copy in just that way.
pub struct TemporaryFile {
    pub file: File,
    name: Option<TemporaryName>,
}

impl TemporaryFile {
    pub fn new_in(folder: BorrowedFd, mode: Mode) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        match fs::openat(folder, ".", flags | OFlags::TMPFILE, mode) {
            Err(Errno::OPNOTSUPP) => {
                let name = TemporaryName::new(folder)?;
                let flags = flags | OFlags::CREATE | OFlags::EXCL;
                let file = fs::openat(folder, name.name(), flags, mode)?.into();
                Ok(Self { file, name: Some(name) })
            }
            unnamed => Ok(Self { file: unnamed?.into(), name: None }),
        }
    }

    /// A private file in the system's temporary folder.
    pub fn scratch() -> io::Result<Self> {
        let path = std::env::temp_dir();
        let create = |folder: File| Self::new_in(folder.as_fd(), Mode::RUSR | Mode::WUSR);
        File::open(&path).and_then(create).map_err(crate::error::with_path(&path))
    }

    /// Gives the file the name `target` in `folder`, where it was made, replacing what has that name.
    pub fn persist(&self, folder: BorrowedFd, target: &Path) -> io::Result<()> {
        if let Some(name) = &self.name {
            return Ok(name.rename_to(target)?);
        }
        // Linking the descriptor itself would need a privilege.
        let source = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |name| fs::linkat(CWD, &source, folder, name, AtFlags::SYMLINK_FOLLOW);
        match link(target) {
            Err(Errno::EXIST) => {}
            linked => return Ok(linked?),
        }
        // A link cannot replace a file, and a rename needs a name to start from.
        let name = TemporaryName::new(folder)?;
        link(name.name())?;
        Ok(name.rename_to(target)?)
    }
}
