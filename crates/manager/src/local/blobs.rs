//! The kernels and initrds that VMs boot from.

use std::io::Read;
use std::time::SystemTime;

use ramet_vmm::api::{Fd, Start};

use super::Local;
use super::store::{BootFiles, Folder};
use crate::error::Context;
use crate::{Name, Result};

impl Local {
    pub(super) fn boot_files(&self, files: &BootFiles) -> Result<Start> {
        let open = |name: &Name| {
            let file = std::fs::File::open(self.blob_path(name));
            file.map(Fd::new)
                .cannot("find the kernel that this VM booted, which archives do not carry")
        };
        let initrd = files.initrd.as_ref().map(open).transpose()?;
        Ok(Start::Boot { kernel: open(&files.kernel)?, initrd, cmdline: files.cmdline.clone() })
    }

    /// Marks the blob as wanted, so that `gc` leaves it until a VM names it.
    pub fn has_blob(&self, name: Name) -> Result<bool> {
        let touch = |file: std::fs::File| file.set_modified(SystemTime::now());
        Ok(std::fs::File::open(self.blob_path(&name)).and_then(touch).is_ok())
    }

    pub fn put_blob(&self, name: Name, size: u64, input: &mut dyn Read) -> Result<()> {
        let mut put = || {
            std::fs::create_dir_all(self.config.home.join("blobs"))?;
            let folder = Folder::open(self.config.home.join("blobs"))?;
            let mut file = folder.scratch()?;
            if std::io::copy(&mut input.take(size), &mut file)? != size {
                return Err(std::io::ErrorKind::UnexpectedEof.into());
            }
            file.sync_all()?;
            folder.adopt(&file, name.as_str())
        };
        put().cannot("store the kernel")
    }

    pub(super) fn blob_path(&self, name: &Name) -> std::path::PathBuf {
        self.config.home.join("blobs").join(name.as_str())
    }
}
