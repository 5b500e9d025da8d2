//! One member of an archive, with its extension records already folded in.

use std::ffi::OsString;
use std::path::PathBuf;

use rustix::fs::Timespec;

pub(crate) const BLOCK: u64 = 512;
pub(crate) const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File { size: u64 },
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
    CharDevice { major: u32, minor: u32 },
    BlockDevice { major: u32, minor: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// As the archive spells it: it may be absolute, or climb out with `..`.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Entry {
    /// An entry that belongs to root and dates from the epoch.
    pub fn new(path: impl Into<PathBuf>, kind: Kind, mode: u32) -> Self {
        Self {
            path: path.into(),
            kind,
            mode,
            uid: 0,
            gid: 0,
            mtime: Timespec::default(),
            xattrs: Vec::new(),
        }
    }

    pub fn size(&self) -> u64 {
        if let Kind::File { size } = self.kind { size } else { 0 }
    }
}

pub(crate) fn padding(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK
}
