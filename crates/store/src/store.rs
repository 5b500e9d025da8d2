//! One home folder's snapshots, image disks and kernels.

use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use ramet_core::{Id, Name};
use ramet_snapshot::{Section, Sections};
use serde::{Deserialize, Serialize};

use crate::boot_files::BootFileStore;
use crate::checked::CheckedLayers;
use crate::collection::{Collection, IfTaken};
use crate::error::{Context, Error, Result};
use crate::folder::Folder;
use crate::layer_folder::LayerFolder;
use crate::layers::{LayerFiles, Layers};
use crate::manifest::Manifest;
use crate::snapshot::{Snapshot, require_manifest, write_manifest};
use crate::staging::{Staging, TemporaryFolders};

/// The manifest of an image's disk: the ids of its layers.
#[derive(Serialize, Deserialize)]
struct ImageDiskV1(Vec<Id>);

impl Section for ImageDiskV1 {
    const KIND: &'static str = "image-disk";
    const VERSION: u32 = 1;
}

/// Any number of processes may use the same home folder at once.
#[derive(Debug)]
pub struct Store {
    pub snapshots: Collection,
    /// The disks that images were unpacked onto, once for all their VMs.
    pub disks: Collection,
    pub boot_files: BootFileStore,
    pub temporary: TemporaryFolders,
    pub(crate) checked: Arc<CheckedLayers>,
}

impl Store {
    pub fn new(home: &Path) -> Self {
        Self {
            snapshots: Collection::new(home, "snapshot"),
            disks: Collection::new(home, "disk"),
            boot_files: BootFileStore::new(home),
            temporary: TemporaryFolders::new(home),
            checked: Arc::new(CheckedLayers::new(home)),
        }
    }

    /// Changes each time that the host boots.
    pub fn boot_id(&self) -> Result<&str> {
        self.checked.boot_id().cannot("read the boot id")
    }

    pub fn layers_in<'a>(&'a self, folder: &'a Folder) -> LayerFolder<'a> {
        LayerFolder { folder, checked: &self.checked }
    }

    pub fn snapshot(&self, name: &Name) -> Result<Snapshot> {
        let (folder, state) = self.snapshots.open(name)?;
        Snapshot::new(folder, state, self.checked.clone())
    }

    /// The snapshot in a folder that is not in the collection, such as a hibernated VM's.
    pub fn snapshot_in(&self, folder: &Folder) -> Result<Snapshot> {
        let state = require_manifest(folder)?;
        Snapshot::new(reopen(folder)?, state, self.checked.clone())
    }

    /// Completes a snapshot whose layers are in `staging`. `copy_budget` is how many scattered pages
    /// a restore may copy, before it needs a flattened file.
    pub fn complete_snapshot(
        &self,
        staging: &Staging,
        manifest: Manifest,
        state: Sections,
        copy_budget: u64,
    ) -> Result<Snapshot> {
        let folder = reopen(&staging.folder)?;
        Snapshot::create(folder, manifest, state, copy_budget, self.checked.clone())
    }

    /// Publishes a snapshot a second time, under a hidden name that follows from what it is.
    pub fn pin_snapshot(&self, name: &Name, holder: &Name) -> Result<Name> {
        let snapshot = self.snapshot(name)?;
        let pin = Name::internal(&pin_kind(holder), snapshot.manifest.id.0);
        let pin = Name::try_from(pin.to_string())
            .map_err(|_| Error::Invalid(format!("{holder} is too long a name to pin under")))?;
        if self.snapshot(&pin).and_then(|pinned| pinned.check_indexes()).is_ok() {
            return Ok(pin);
        }
        let staging = self.temporary.stage()?;
        for file in snapshot.folder.names().cannot("list a snapshot's files")? {
            staging.folder.link_from(&snapshot.folder, &file).cannot("pin a snapshot")?;
        }
        drop(snapshot);
        self.snapshots.publish(&staging, &pin, IfTaken::Replace)?;
        Ok(pin)
    }

    pub fn pins(&self, holder: &Name) -> Result<Vec<Name>> {
        self.snapshots.internal_names(&pin_kind(holder))
    }

    /// An image's disk. Its layers stay for as long as the folder is held.
    pub fn disk(&self, name: &Name) -> Result<(Folder, Layers)> {
        let (folder, sections) = self.disks.open(name)?;
        let ImageDiskV1(ids) = sections.get().cannot("use the image's disk")?;
        Ok((folder, Layers(ids)))
    }

    /// Whether an image's disk is there, and looks whole.
    pub fn has_disk(&self, name: &Name) -> bool {
        self.disk(name).and_then(|(folder, layers)| self.layers_in(&folder).chain(&layers)).is_ok()
    }

    /// Publishes a disk of `pages` pages: the page stream `changes`, over the layers of `base`.
    pub fn put_disk(
        &self,
        name: &Name,
        base: Option<(&Folder, &Layers)>,
        pages: u64,
        changes: &mut dyn Read,
    ) -> Result<()> {
        let staging = self.temporary.stage()?;
        let mut layers = Layers::default();
        if let Some((folder, base)) = base {
            staging.folder.link_layers(folder, base.file_names())?;
            layers = base.clone();
        }
        let changes = BufReader::new(changes);
        self.layers_in(&staging.folder).add_layer(&mut layers, Id::random(), pages, changes)?;
        let mut sections = Sections::default();
        sections.put(&ImageDiskV1(layers.0));
        write_manifest(&staging.folder, &sections)?;
        self.disks.publish(&staging, name, IfTaken::Replace)
    }

    /// Removes the disks and snapshots whose internal names were made with this `kind`.
    pub fn remove_internal(&self, kind: &str) -> Result<()> {
        for collection in [&self.snapshots, &self.disks] {
            for name in collection.internal_names(kind)? {
                collection.remove_if_there(&name)?;
            }
        }
        Ok(())
    }
}

fn pin_kind(holder: &Name) -> String {
    format!("pin-{holder}")
}

fn reopen(folder: &Folder) -> Result<Folder> {
    folder.reopen().cannot(format_args!("open {}", folder.path.display()))
}
