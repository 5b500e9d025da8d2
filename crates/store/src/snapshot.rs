//! An open snapshot: a manifest with the machine's state, and layers of RAM and disk.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use ramet_core::found;
use ramet_hypervisor::kvm::HostCpu;
use ramet_memory::{MappingPlan, RestoreMode};
use ramet_snapshot::{LayerWriter, Placement, Sections};
use rustix::fs::OFlags;

use crate::checked::CheckedLayers;
use crate::error::{Context, Result};
use crate::folder::Folder;
use crate::layer_folder::{Access, LayerFolder, OpenFile};
use crate::layers::LayerFiles;
use crate::manifest::{MANIFEST, Manifest};

/// Whether a snapshot's folder is to outlast this command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    Lasting,
    Temporary,
}

/// Its files stay for as long as it is held, even if it is removed.
#[derive(Debug)]
pub struct Snapshot {
    pub folder: Folder,
    pub manifest: Manifest,
    /// The manifest, and the state of the vCPUs and devices.
    pub state: Sections,
    pub durability: Durability,
    checked: Arc<CheckedLayers>,
}

impl Snapshot {
    pub(crate) fn new(
        folder: Folder,
        state: Sections,
        checked: Arc<CheckedLayers>,
    ) -> Result<Self> {
        let manifest = Manifest::from_sections(&state)?;
        Ok(Self { folder, manifest, state, durability: Durability::Lasting, checked })
    }

    /// Writes the manifest into a folder that has the layers. `copy_budget` is how many scattered
    /// pages a restore may copy, before it needs a flattened file.
    pub(crate) fn create(
        folder: Folder,
        mut manifest: Manifest,
        mut state: Sections,
        copy_budget: u64,
        checked: Arc<CheckedLayers>,
    ) -> Result<Self> {
        let ram = LayerFolder { folder: &folder, checked: &checked }.chain(&manifest.pages.ram)?;
        manifest.flatten = MappingPlan::new(&ram, copy_budget).is_none();
        manifest.put_into(&mut state);
        write_manifest(&folder, &state)?;
        Ok(Self { folder, manifest, state, durability: Durability::Lasting, checked })
    }

    pub fn check_runs_on(&self, here: &HostCpu) -> Result<()> {
        self.manifest.check_runs_on(here, &self.state)
    }

    pub fn layers(&self) -> LayerFolder<'_> {
        LayerFolder { folder: &self.folder, checked: &self.checked }
    }

    /// The files that a VMM makes RAM from in this mode.
    pub fn ram_files(&self, mode: RestoreMode) -> Result<Vec<OpenFile>> {
        let ram = &self.manifest.pages.ram;
        match mode {
            RestoreMode::Mmap if self.manifest.flatten => Ok(vec![self.flattened_file()?]),
            RestoreMode::Mmap => self.layers().files(ram, Access::Map),
            RestoreMode::Copy | RestoreMode::OnDemand => self.layers().files(ram, Access::Read),
        }
    }

    /// Where clones keep what they learn of the pages that they touch. Like the flattened file, it
    /// is only a cache. A guest that is given a network wakes by another path, and has its own.
    pub fn hint_file(&self, mode: RestoreMode, has_network: bool) -> Option<File> {
        if mode == RestoreMode::Copy {
            return None;
        }
        let name = format!("{mode}{}.hint", if has_network { "-net" } else { "" });
        self.folder.writable(&name, OFlags::empty()).ok()
    }

    /// Checks that every layer is there, and that its index is sound. That is quick.
    pub fn check_indexes(&self) -> Result<()> {
        self.manifest.pages.file_names().try_for_each(|name| self.layers().check_index(&name))
    }

    /// Checks every page.
    pub fn verify(&self) -> Result<()> {
        let flattened = self.existing_flattened_name();
        let mut names = self.manifest.pages.file_names().chain(flattened);
        names.try_for_each(|name| self.layers().verify(&name))
    }

    /// The manifest, the layers, and the flattened file if there is one.
    pub fn paths(&self) -> Vec<PathBuf> {
        let names = [MANIFEST.into()].into_iter().chain(self.manifest.pages.file_names());
        let names = names.chain(self.existing_flattened_name());
        names.map(|name| self.folder.path.join(name)).collect()
    }

    /// The one file that stands for all of RAM's layers. It is a cache, so one that is missing or
    /// damaged is built again.
    fn flattened_file(&self) -> Result<OpenFile> {
        let name = self.flattened_name();
        let open = || self.layers().file(&name, Access::Map);
        if let Ok(file) = open() {
            return Ok(file);
        }
        // Clones that start together build it once between them.
        let turn = self.folder.read_only(MANIFEST).cannot("lock the snapshot")?;
        turn.lock().cannot("lock the snapshot")?;
        if let Ok(file) = open() {
            return Ok(file);
        }
        let ram = self.layers().chain(&self.manifest.pages.ram)?;
        let build = || -> ramet_snapshot::Result<()> {
            let pages = self.manifest.spec.layout.pages();
            let draft = self.folder.draft()?;
            let mut writer = LayerWriter::new(draft.file.try_clone()?, pages, Placement::InPlace);
            writer.add_chain(&ram)?;
            let file = writer.finish()?;
            self.checked.insert_new(&file)?;
            if self.durability == Durability::Lasting {
                file.sync_all()?;
            }
            Ok(self.folder.publish(&draft, &name)?)
        };
        build().cannot("flatten the snapshot's memory")?;
        open()
    }

    fn flattened_name(&self) -> String {
        format!("{}.flat", self.manifest.id)
    }

    fn existing_flattened_name(&self) -> Option<String> {
        Some(self.flattened_name()).filter(|name| self.folder.contains(name).unwrap_or(false))
    }
}

/// Nothing if the folder has no manifest.
pub(crate) fn read_manifest(folder: &Folder) -> Result<Option<Sections>> {
    let read = || -> ramet_snapshot::Result<_> {
        let bytes = found(folder.read(MANIFEST, Sections::MAX_BYTES))?;
        bytes.map(|bytes| Sections::from_bytes(&bytes)).transpose()
    };
    read().cannot(format_args!("read {}/{MANIFEST}", folder.path.display()))
}

pub(crate) fn require_manifest(folder: &Folder) -> Result<Sections> {
    let missing = ramet_snapshot::Error::Damaged("it is missing".into());
    read_manifest(folder)?
        .ok_or(missing)
        .cannot(format_args!("read {}/{MANIFEST}", folder.path.display()))
}

pub(crate) fn write_manifest(folder: &Folder, sections: &Sections) -> Result<()> {
    let bytes = sections.to_bytes().cannot("write the manifest")?;
    folder.write_immutable(MANIFEST, &bytes).cannot("write the manifest")
}
