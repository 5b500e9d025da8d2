//! A snapshot in a folder of the caller's choice. It holds what a folder of the store does.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ramet_core::{Context, Error, ErrorKind, Result};
use ramet_memory::{COPY_BUDGET, Layout, MappingPlan};
use ramet_snapshot::{Chain, Layer, Sections};
use ramet_store::{LayerFiles, Layers, MANIFEST, Manifest};

/// An open snapshot of a bare guest. Its VMs go on working if its folder is removed.
#[derive(Clone, Debug)]
pub struct Snapshot {
    folder: PathBuf,
    pub(crate) manifest: Manifest,
    state: Sections,
    pub(crate) ram: Arc<Chain>,
}

impl Snapshot {
    /// Checks every page, because a clone maps the files and would not notice damage.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let snapshot = Self::open_unchecked(folder.as_ref())?;
        let mut layers = snapshot.ram.layers().iter();
        layers.try_for_each(Layer::verify).cannot("trust a layer")?;
        Ok(snapshot)
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Its RAM's size, and how far a clone may grow that.
    pub fn layout(&self) -> &Layout {
        &self.manifest.spec.layout
    }

    /// The state of its vCPUs and devices.
    pub fn state(&self) -> &Sections {
        &self.state
    }

    /// Makes a snapshot in a new folder, whole or not at all. `changes` is a page stream of how its
    /// RAM differs from `parent`.
    pub(crate) fn create(
        folder: &Path,
        mut manifest: Manifest,
        mut state: Sections,
        parent: Option<&Self>,
        changes: impl Read,
    ) -> Result<Self> {
        let action = || format!("write {}", folder.display());
        let folder = std::path::absolute(folder).cannot(action())?;
        let (Some(beside), false) = (folder.parent(), folder.exists()) else {
            return Err(Error::new(ErrorKind::Taken, format!("{} exists", folder.display())));
        };
        let mut staging = tempfile::tempdir_in(beside).cannot(action())?;
        let files = PlainFolder(staging.path());
        if let Some(parent) = parent {
            manifest.pages.ram = files.inherit(parent)?;
        }
        manifest.stored_bytes = files.add_changes(&mut manifest.pages, &manifest.spec, changes)?;
        let plan = MappingPlan::new(&files.chain(&manifest.pages.ram)?, COPY_BUDGET);
        manifest.flatten = plan.is_none();
        manifest.put_into(&mut state);

        let publish = || -> ramet_snapshot::Result<()> {
            let mut file = files.create(MANIFEST)?;
            file.write_all(&state.to_bytes()?)?;
            files.written(&file)?;
            // Windows cannot move a folder while a file in it is open.
            drop(file);
            sync_folder(staging.path())?;
            fs::rename(staging.path(), &folder)?;
            Ok(sync_folder(beside)?)
        };
        publish().cannot(action())?;
        staging.disable_cleanup(true);
        Self::open_unchecked(&folder)
    }

    fn open_unchecked(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let read = || -> ramet_snapshot::Result<Sections> {
            let mut bytes = Vec::new();
            File::open(&path)?.take(Sections::MAX_BYTES as u64).read_to_end(&mut bytes)?;
            Sections::from_bytes(&bytes)
        };
        let state = read().cannot(format_args!("read {}", path.display()))?;
        let manifest = Manifest::from_sections(&state)?;
        if !manifest.spec.is_bare() {
            return Err(Error::invalid("that snapshot is of a Linux guest, and not a bare one"));
        }
        let ram = Arc::new(PlainFolder(folder).chain(&manifest.pages.ram)?);
        Ok(Self { folder: folder.into(), manifest, state, ram })
    }
}

struct PlainFolder<'a>(&'a Path);

impl PlainFolder<'_> {
    /// Hard-links the layers of `parent`. If it has been removed or is on another file system, its
    /// pages are copied from the files that are open.
    fn inherit(&self, parent: &Snapshot) -> Result<Layers> {
        let layers = &parent.manifest.pages.ram;
        let link = |name: String| fs::hard_link(parent.folder.join(&name), self.0.join(name));
        if layers.file_names().try_for_each(link).is_ok() {
            return Ok(layers.clone());
        }
        for name in layers.file_names() {
            ramet_core::found(self.remove(&name)).cannot("remove a layer")?;
        }
        Ok(self.copy_chain(&parent.ram, parent.layout().pages())?)
    }
}

impl LayerFiles for PlainFolder<'_> {
    fn open(&self, name: &str) -> ramet_store::Result<Layer> {
        let path = self.0.join(name).display().to_string();
        let open = || Layer::open(File::open(self.0.join(name))?, path.clone());
        open().map_err(|source| ramet_store::Error::Data { action: format!("open {path}"), source })
    }

    fn create(&self, name: &str) -> io::Result<File> {
        File::create_new(self.0.join(name))
    }

    fn written(&self, file: &File) -> io::Result<()> {
        file.sync_all()
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }
}

/// Windows cannot open a folder as a file, and NTFS journals its names.
fn sync_folder(path: &Path) -> io::Result<()> {
    if cfg!(windows) { Ok(()) } else { File::open(path)?.sync_all() }
}
