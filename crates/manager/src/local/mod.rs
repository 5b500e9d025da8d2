//! The VMs of this machine. The emulated host runs this same code inside itself.

mod archive;
mod blobs;
mod boot;
mod capture;
mod cgroup;
pub mod child;
mod clone;
mod disks;
mod doctor;
mod facts;
mod failpoint;
mod gc;
mod grants;
mod launch;
mod layered;
mod lifecycle;
mod network;
mod restore;
mod rewind;
mod source;
pub mod spawn;
mod store;
mod survey;
mod vm;

use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::OnceLock;

pub use archive::read_state;
pub use boot::NewVm;
pub use clone::FirstRequest;
pub use facts::{check_linux_guests, has_hardware_virtualization};
pub use network::packet_pair;
pub use store::{BootFiles, DISK_SIZES, Folder, Linux, Manifest, Spec, Staging, names_in};

use self::facts::{Facts, open_kvm};
use self::failpoint::failpoint;
use self::store::{Shelf, Snapshot};
use self::vm::Vm;
use crate::error::Context;
use crate::{Config, Name, Result};

#[derive(Debug)]
pub struct Local {
    config: Config,
    snapshots: Shelf,
    /// The disks of images.
    disks: Shelf,
    facts: OnceLock<Facts>,
    shortcuts: rewind::Shortcuts,
}

impl Local {
    pub fn new(config: Config) -> Self {
        let (snapshots, disks) =
            (Shelf::new(&config.home, "snapshot"), Shelf::new(&config.home, "disk"));
        Self { config, snapshots, disks, facts: OnceLock::new(), shortcuts: Default::default() }
    }

    fn snapshot(&self, name: &Name) -> Result<Snapshot> {
        let (folder, state) = self.snapshots.open(name)?;
        Snapshot::new(folder, state)
    }

    fn lock(&self, name: &Name) -> Result<Vm> {
        Vm::lock(&self.config.home, name)
    }
}

/// Snapshots hold all of a guest's secrets, so the folder is closed to others even if it was there.
pub fn make_private_folder(path: &Path) -> Result<()> {
    let make = || {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        if rustix::fs::stat(path)?.st_mode & 0o077 != 0 {
            rustix::fs::chmod(path, rustix::fs::Mode::RWXU)?;
        }
        std::io::Result::Ok(())
    };
    make().cannot(format_args!("use {} as RAMET_HOME", path.display()))
}
