//! A snapshot: a manifest with the machine's state, and layers of RAM and disk.

use std::io::Read;
use std::time::SystemTime;

use ramet_hypervisor::Platform;
use ramet_memory::{Layout, Plan, RestoreMode};
use ramet_protocol::control::Defaults;
use ramet_snapshot::{LayerWriter, PAGE, Placement, Section, Sections};
use ramet_vmm::api::{Fd, LayerFile};
use ramet_vmm::machine::MAX_VCPUS;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::layers::{self, Layers, MAX_LAYERS};
use super::{Edition, Folder, MANIFEST};
use crate::error::Context;
use crate::info::timestamp;
use crate::name::Id;
use crate::{Error, Name, Result, SnapshotInfo};

pub const DISK_SIZES: std::ops::RangeInclusive<u64> = 16 << 20..=4 << 40;

/// What a VM is. It is fixed at boot, except that restores may grow its RAM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub vcpus: u8,
    pub layout: Layout,
    pub boot: BootFiles,
    /// A bare VM has none.
    pub linux: Option<Linux>,
}

/// What a cold boot needs. The names are of blobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootFiles {
    pub kernel: Name,
    pub initrd: Option<Name>,
    pub cmdline: String,
    /// Whether a cold boot may take whichever kernel and agent Ramet has by then.
    pub stock: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Linux {
    pub image: String,
    pub defaults: Defaults,
    pub disk_pages: u64,
    /// The version of its agent's protocol.
    pub protocol: u32,
}

impl Spec {
    pub fn image(&self) -> Option<String> {
        self.linux.as_ref().map(|linux| ramet_protocol::printable(&linux.image))
    }
}

/// The contents of a VM's RAM and disk at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    pub ram: Layers,
    pub disk: Layers,
}

impl Pages {
    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.ram.file_names().chain(self.disk.file_names())
    }

    /// Adds a layer to each, from a page stream of RAM and then one of the disk. Returns their size.
    pub fn add_changes(&mut self, to: &Folder, spec: &Spec, mut stream: impl Read) -> Result<u64> {
        let ram = self.ram.add_changes(to, spec.layout.pages(), &mut stream)?;
        let disk = |linux: &Linux| self.disk.add_changes(to, linux.disk_pages, stream);
        Ok(ram + spec.linux.as_ref().map_or(Ok(0), disk)?)
    }

    pub fn link(&self, from: &Folder, to: &Folder) -> Result<()> {
        self.ram.link(from, to).and_then(|()| self.disk.link(from, to))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub id: Id,
    pub created: SystemTime,
    pub parent: Option<Name>,
    pub spec: Spec,
    pub platform: Platform,
    pub pages: Pages,
    pub stored_bytes: u64,
    pub pause_us: u64,
    /// Whether RAM is too scattered over its layers to be mapped from them.
    pub flatten: bool,
}

impl Section for Manifest {
    const KIND: &'static str = "snapshot";
    const VERSION: u32 = 1;
}

impl Manifest {
    /// It may have been imported, so nothing in it is taken on trust.
    pub fn from_sections(sections: &Sections) -> Result<Self> {
        let manifest: Self = sections.get().cannot("use the snapshot")?;
        let Spec { vcpus, layout, linux, .. } = &manifest.spec;
        layout.check().cannot("use the snapshot")?;
        let disk_fits = |linux: &Linux| DISK_SIZES.contains(&linux.disk_pages.saturating_mul(PAGE));
        let layers = manifest.pages.ram.0.len().max(manifest.pages.disk.0.len());
        if !(1..=MAX_VCPUS).contains(vcpus) || !linux.iter().all(disk_fits) || layers > MAX_LAYERS {
            return Err(Error::invalid(
                "the snapshot's vCPUs, disk or layers are past Ramet's limits",
            ));
        }
        Ok(manifest)
    }

    pub fn check_runs_on(&self, here: &Platform) -> Result<()> {
        let mut missing = here.lacks(&self.platform);
        let protocol = self.spec.linux.as_ref().map(|linux| linux.protocol);
        let newer = protocol.filter(|version| *version > ramet_protocol::VERSION);
        missing.extend(newer.map(|version| format!("a Ramet with agent protocol {version}")));
        if missing.is_empty() {
            return Ok(());
        }
        let missing = ramet_protocol::printable(&missing.join(", "));
        Err(Error::invalid(format_args!(
            "this host cannot run the snapshot, which needs {missing}"
        )))
    }

    /// Decides `flatten`, given how many scattered pages a restore may copy.
    pub fn plan(&mut self, folder: &Folder, budget: u64) -> Result<()> {
        self.flatten = Plan::new(&self.pages.ram.open(folder)?, budget).is_none();
        Ok(())
    }
}

/// An open snapshot. Its files stay for as long as it is held, even if it is removed.
#[derive(Debug)]
pub struct Snapshot {
    pub folder: Folder,
    pub manifest: Manifest,
    pub state: Sections,
    /// Whether the folder is to outlast this command.
    pub lasting: bool,
}

impl Snapshot {
    pub fn new(folder: Folder, state: Sections) -> Result<Self> {
        Ok(Self { folder, manifest: Manifest::from_sections(&state)?, state, lasting: true })
    }

    pub fn edition(&self) -> Option<Edition> {
        Edition::of(self.folder.read_only(MANIFEST).and_then(|file| file.metadata()))
    }

    /// RAM as few enough runs to map.
    pub fn mappable_ram(&self) -> Result<Vec<LayerFile>> {
        if !self.manifest.flatten {
            return self.manifest.pages.ram.hand_over(&self.folder);
        }
        self.flatten()?;
        Ok(vec![layers::hand_over(&self.folder, &self.flat_name())?])
    }

    /// Where clones keep what they learn of the pages that they touch. Like the flattened file, it
    /// is only a cache. A guest that is given a network wakes by another path.
    pub fn hint(&self, mode: RestoreMode, network: bool) -> Option<Fd> {
        let name = format!("{mode}{}.hint", if network { "-net" } else { "" });
        let open = || self.folder.writable(&name, OFlags::empty()).ok();
        (mode != RestoreMode::Copy).then(open).flatten().map(Fd::new)
    }

    /// Makes sure of the one file that stands for all of RAM's layers. It is only a cache.
    pub fn flatten(&self) -> Result<()> {
        let name = self.flat_name();
        if !self.manifest.flatten || layers::open_layer(&self.folder, &name).is_ok() {
            return Ok(());
        }
        // Clones that start together build it once between them.
        let turn = self.folder.read_only(MANIFEST).and_then(|file| file.lock().map(|()| file));
        let _turn = turn.cannot("lock the snapshot")?;
        if layers::open_layer(&self.folder, &name).is_ok() {
            return Ok(());
        }
        let chain = self.manifest.pages.ram.open(&self.folder)?;
        let build = || -> ramet_snapshot::Result<()> {
            let pages = self.manifest.spec.layout.pages();
            let mut writer = LayerWriter::new(self.folder.scratch()?, pages, Placement::InPlace);
            writer.add_chain(&chain)?;
            let file = writer.finish()?;
            if self.lasting {
                file.sync_all()?;
            }
            self.folder.remove_file(&name)?;
            Ok(self.folder.adopt(&file, &name)?)
        };
        build().cannot("flatten the snapshot's memory")
    }

    /// Checks every index and, if `thorough`, every page.
    pub fn verify(&self, thorough: bool) -> Result<()> {
        let flat = self.folder.read_only(&self.flat_name()).is_ok().then(|| self.flat_name());
        for name in self.manifest.pages.file_names().chain(flat.filter(|_| thorough)) {
            let layer = layers::open_layer(&self.folder, &name)?;
            if thorough {
                layer.verify().cannot("trust a layer")?;
            }
        }
        Ok(())
    }

    pub fn info(&self, name: &Name) -> SnapshotInfo {
        let Manifest { spec, pages, .. } = &self.manifest;
        let files = [MANIFEST.into()].into_iter().chain(pages.file_names());
        let flat = Some(self.folder.path.join(self.flat_name())).filter(|path| path.exists());
        SnapshotInfo {
            name: name.clone(),
            damaged: None,
            parent: self.manifest.parent.clone().filter(|parent| !parent.is_internal()),
            created: timestamp(self.manifest.created),
            image: spec.image(),
            cpus: spec.vcpus,
            memory_bytes: spec.layout.bytes(),
            max_memory_bytes: spec.layout.capacity,
            stored_bytes: self.manifest.stored_bytes,
            layers: pages.ram.0.len(),
            pause_us: self.manifest.pause_us,
            files: files.map(|file| self.folder.path.join(file)).chain(flat).collect(),
        }
    }

    fn flat_name(&self) -> String {
        format!("{}.flat", self.manifest.id)
    }
}
