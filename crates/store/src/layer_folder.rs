//! The layer files in a folder of the store: opening them, and checking each before its first use.

use std::fs::File;
use std::io;

use ramet_core::Id;
use ramet_snapshot::Layer;

use crate::checked::CheckedLayers;
use crate::error::{Context, Result};
use crate::folder::Folder;
use crate::layers::{LayerFiles, Layers, file_name};

/// How a layer is going to be used, which decides how much of it is checked beforehand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Through [`ramet_snapshot::Chain::read`], which checks each page if the layer has page hashes.
    Read,
    /// Through a mapping, which checks nothing.
    Map,
}

/// A layer file that is open for reading only, and fit for its [`Access`].
#[derive(Debug)]
pub struct OpenFile {
    pub file: File,
    /// For errors.
    pub path: String,
}

/// A folder, as a place that holds layer files.
#[derive(Clone, Copy, Debug)]
pub struct LayerFolder<'a> {
    pub(crate) folder: &'a Folder,
    pub(crate) checked: &'a CheckedLayers,
}

impl LayerFolder<'_> {
    /// Opens layers for a VMM.
    pub fn files(&self, layers: &Layers, access: Access) -> Result<Vec<OpenFile>> {
        layers.file_names().map(|name| self.file(&name, access)).collect()
    }

    /// Checks that a layer is there, and that its index is sound. That is quick.
    pub fn check_index(&self, name: &str) -> Result<()> {
        as_layer(&self.open_unchecked(name)?).map(drop)
    }

    /// Checks every page of a layer, unless that was done since the host booted.
    pub(crate) fn check_whole(&self, id: Id) -> Result<()> {
        self.file(&file_name(&id), Access::Map).map(drop)
    }

    /// Checks every page of a layer, whether or not that was done before.
    pub fn verify(&self, name: &str) -> Result<()> {
        let open = self.open_unchecked(name)?;
        let verified = as_layer(&open)?.verify().cannot("trust a layer");
        if let (Err(_), Ok(stamp)) = (&verified, self.checked.stamp(&open.file)) {
            self.checked.remove(stamp);
        }
        verified
    }

    pub(crate) fn file(&self, name: &str, access: Access) -> Result<OpenFile> {
        let open = self.open_unchecked(name)?;
        let action = || format!("check {}", open.path);
        let stamp = self.checked.stamp(&open.file).cannot(action())?;
        if self.checked.contains(stamp) {
            return Ok(open);
        }
        let layer = as_layer(&open)?;
        if access == Access::Read && layer.checks_reads() {
            return Ok(open);
        }
        // Clones that start together check it once between them.
        let turn = self.open_unchecked(name)?;
        turn.file.lock().cannot(action())?;
        if !self.checked.contains(stamp) {
            tracing::debug!(path = open.path, "checking a layer before its first use");
            layer.verify().cannot("trust a layer")?;
            self.checked.insert(stamp);
        }
        Ok(open)
    }

    fn open_unchecked(&self, name: &str) -> Result<OpenFile> {
        let path = self.folder.path.join(name).display().to_string();
        let file = self.folder.read_only(name).cannot(format_args!("open {path}"))?;
        Ok(OpenFile { file, path })
    }
}

fn as_layer(open: &OpenFile) -> Result<Layer> {
    let file = open.file.try_clone().cannot(format_args!("open {}", open.path))?;
    Layer::open(file, open.path.clone()).cannot("use a layer")
}

impl LayerFiles for LayerFolder<'_> {
    fn open(&self, name: &str) -> Result<Layer> {
        let OpenFile { file, path } = self.file(name, Access::Read)?;
        Layer::open(file, path).cannot("use a layer")
    }

    fn create(&self, name: &str) -> io::Result<File> {
        self.folder.immutable(name)
    }

    fn written(&self, file: &File) -> io::Result<()> {
        self.checked.insert_new(file)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.folder.remove_file(name)
    }
}
