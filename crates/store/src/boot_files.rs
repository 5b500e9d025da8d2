//! The kernels and initrds that VMs boot from. Each is named after its contents.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ramet_core::Name;

use crate::error::{Context, Result};
use crate::folder::Folder;

#[derive(Debug)]
pub struct BootFileStore {
    pub(crate) path: PathBuf,
}

impl BootFileStore {
    pub(crate) fn new(home: &Path) -> Self {
        Self { path: home.join("blobs") }
    }

    pub fn open(&self, name: &Name) -> Result<File> {
        File::open(self.path.join(name.as_str()))
            .cannot("find the kernel that this VM booted, which archives do not carry")
    }

    /// Also marks the file as wanted, so that `gc` leaves it until a VM names it.
    pub fn contains(&self, name: &Name) -> bool {
        self.open(name).is_ok_and(|file| file.set_modified(SystemTime::now()).is_ok())
    }

    pub fn put(&self, name: &Name, size: u64, input: &mut dyn Read) -> Result<()> {
        let mut put = || {
            std::fs::create_dir_all(&self.path)?;
            let folder = Folder::open(self.path.clone())?;
            let mut file = folder.scratch()?;
            if io::copy(&mut input.take(size), &mut file)? != size {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof));
            }
            file.sync_all()?;
            folder.adopt(&file, name.as_str())
        };
        put().cannot("store the kernel")
    }
}
