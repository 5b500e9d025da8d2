//! The programs under test, each with a snapshot of the same warmed guest.

mod api;
mod cloud_hypervisor;
mod firecracker;
mod floor;
pub mod ramet;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use cloud_hypervisor::CloudHypervisor;
pub use firecracker::{Capture, Firecracker};
pub use floor::Floor;
pub use ramet::{BASE, Ramet};

use super::Options;
use super::guest::Guest;
use super::workload::Question;

/// How a clone gets its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Mmap,
    Copy,
    OnDemand,
}

pub trait Contender: Sync {
    fn name(&self) -> &'static str;

    fn supports(&self, mode: Mode) -> bool;

    /// Spawns a clone of the warmed guest, and waits for its answer to a first question.
    fn clone_and_ask(&self, mode: Mode, question: Question) -> Result<Guest>;
}

/// Everyone in this run.
pub struct Field {
    pub scratch: PathBuf,
    pub ramet: Option<Ramet>,
    pub firecracker: Option<Firecracker>,
    pub cloud_hypervisor: Option<CloudHypervisor>,
    floor: Floor,
}

impl Field {
    pub fn prepare(options: &Options, scratch: &Path) -> Result<Self> {
        let kernel = scratch.join("probe.elf");
        fs::write(&kernel, ramet_probe::IMAGE)?;
        let folder = |name: &str| {
            let folder = scratch.join(name);
            fs::create_dir(&folder).map(|()| folder)
        };
        let ramet = (!options.no_ramet)
            .then(|| Ramet::prepare(options.ramet.as_deref(), &kernel, scratch.join("ramet")));
        let firecracker = options.firecracker.as_deref();
        let cloud_hypervisor = options.cloud_hypervisor.as_deref();
        let field = Self {
            scratch: scratch.to_owned(),
            ramet: ramet.transpose().context("cannot prepare Ramet")?,
            firecracker: firecracker
                .map(|binary| Firecracker::prepare(binary, &kernel, folder("firecracker")?))
                .transpose()
                .context("cannot prepare Firecracker")?,
            cloud_hypervisor: cloud_hypervisor
                .map(|binary| CloudHypervisor::prepare(binary, &kernel, folder("cloud")?))
                .transpose()
                .context("cannot prepare Cloud Hypervisor")?,
            floor: Floor::prepare(folder("floor")?).context("cannot prepare the floor")?,
        };
        // Otherwise the snapshots would be written back while someone is on the clock.
        rustix::fs::syncfs(fs::File::open(scratch)?)?;
        Ok(field)
    }

    pub fn peers(&self) -> impl Iterator<Item = &dyn Contender> {
        let firecracker = self.firecracker.iter().map(|peer| peer as &dyn Contender);
        firecracker.chain(self.cloud_hypervisor.iter().map(|peer| peer as &dyn Contender))
    }

    pub fn supporting(&self, mode: Mode) -> impl Iterator<Item = &dyn Contender> {
        let ramet = self.ramet.iter().map(|ramet| ramet as &dyn Contender);
        let all = ramet.chain(self.peers()).chain([&self.floor as &dyn Contender]);
        all.filter(move |contender| contender.supports(mode))
    }
}
