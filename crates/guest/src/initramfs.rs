//! Builds the cpio archive that the kernel unpacks as its first root.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpio::newc::Builder;

use crate::error::{Result, cannot};

const FILE: u32 = 0o100_000;
const FOLDER: u32 = 0o040_755;
const LINK: u32 = 0o120_777;
const CHARACTER_DEVICE: u32 = 0o020_600;

/// An uncompressed archive. Paths are absolute, and the folders above them are made as needed.
#[derive(Debug)]
pub struct Initramfs {
    bytes: Vec<u8>,
    folders: HashSet<PathBuf>,
}

impl Initramfs {
    pub fn new() -> Result<Self> {
        let mut archive = Self { bytes: Vec::new(), folders: HashSet::from(["/".into()]) };
        // Init gets its stdio from these, before it can mount `/dev`.
        for (path, major, minor) in [("/dev/console", 5, 1), ("/dev/null", 1, 3)] {
            let device =
                |entry: Builder| entry.mode(CHARACTER_DEVICE).rdev_major(major).rdev_minor(minor);
            archive.add(path.as_ref(), &device, &[])?;
        }
        Ok(archive)
    }

    pub fn file(&mut self, path: impl AsRef<Path>, mode: u32, content: &[u8]) -> Result<()> {
        self.add(path.as_ref(), &|entry| entry.mode(FILE | mode & 0o7777), content)
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: &str) -> Result<()> {
        self.add(path.as_ref(), &|entry| entry.mode(LINK), target.as_bytes())
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(cpio::newc::trailer(self.bytes)?)
    }

    fn add(&mut self, path: &Path, kind: &dyn Fn(Builder) -> Builder, data: &[u8]) -> Result<()> {
        if let Some(parent) = path.parent()
            && self.folders.insert(parent.into())
        {
            self.add(parent, &|entry| entry.mode(FOLDER), &[])?;
        }
        let mut write = || {
            let name = path.to_str().and_then(|name| name.strip_prefix('/'));
            let name = name.ok_or_else(|| io::Error::other("it is not an absolute UTF-8 path"))?;
            let length = u32::try_from(data.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
            let mut entry = kind(Builder::new(name)).write(&mut self.bytes, length);
            entry.write_all(data)?;
            entry.finish().map(drop)
        };
        write().map_err(cannot("add to the initramfs", path))
    }
}
