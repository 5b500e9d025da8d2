//! Chains of layer files in a folder: checking them, adding to them, and keeping them short.

use std::fs::File;
use std::io::Read;

use ramet_core::Id;
use ramet_snapshot::{Chain, Layer, LayerWriter, PAGE, Placement};

use crate::checked::CheckedLayers;
use crate::error::{Context, Result};
use crate::folder::Folder;
use crate::spec::Spec;

/// A restore opens and links each layer, so a chain is never longer than this.
pub const MAX_LAYERS: usize = 8;

/// The layers of one RAM or disk, oldest first. Every folder that uses one has a hard link to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layers(pub Vec<Id>);

impl Layers {
    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(file_name)
    }

    pub fn link(&self, from: &Folder, to: &Folder) -> Result<()> {
        for name in self.file_names() {
            to.link_from(from, &name)
                .cannot(format_args!("link {}/{name}", from.path.display()))?;
        }
        Ok(())
    }
}

/// The contents of a VM's RAM and disk at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pages {
    pub ram: Layers,
    pub disk: Layers,
}

impl Pages {
    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.ram.file_names().chain(self.disk.file_names())
    }

    pub fn link(&self, from: &Folder, to: &Folder) -> Result<()> {
        self.ram.link(from, to)?;
        self.disk.link(from, to)
    }
}

/// How a layer is going to be used, which decides how much of it is checked beforehand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Through [`Chain::read`], which checks each page if the layer has page hashes.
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
    /// Opens layers to read from.
    pub fn chain(&self, layers: &Layers) -> Result<Chain> {
        let open = |OpenFile { file, path }| Layer::open(file, path).cannot("use a layer");
        let files = self.files(layers, Access::Read)?;
        files.into_iter().map(open).collect::<Result<_>>().map(Chain::new)
    }

    /// Opens layers for a VMM.
    pub fn files(&self, layers: &Layers, access: Access) -> Result<Vec<OpenFile>> {
        layers.file_names().map(|name| self.file(&name, access)).collect()
    }

    /// Checks that a layer is there, and that its index is sound. That is quick.
    pub fn check_index(&self, name: &str) -> Result<()> {
        as_layer(&self.open(name)?).map(drop)
    }

    /// Checks every page of a layer, unless that was done since the host booted.
    pub(crate) fn check_whole(&self, id: Id) -> Result<()> {
        self.file(&file_name(&id), Access::Map).map(drop)
    }

    /// Checks every page of a layer, whether or not that was done before.
    pub fn verify(&self, name: &str) -> Result<()> {
        let open = self.open(name)?;
        let verified = as_layer(&open)?.verify().cannot("trust a layer");
        if let (Err(_), Ok(stamp)) = (&verified, self.checked.stamp(&open.file)) {
            self.checked.remove(stamp);
        }
        verified
    }

    /// Adds a layer to each of `pages`, from a page stream of RAM and then one of the disk.
    /// Returns how many bytes they store.
    pub fn add_changes(
        &self,
        pages: &mut Pages,
        spec: &Spec,
        mut stream: impl Read,
    ) -> Result<u64> {
        let ram_pages = spec.layout.pages();
        let mut stored = self.add_layer(&mut pages.ram, Id::random(), ram_pages, &mut stream)?;
        if let Some(linux) = spec.linux() {
            stored += self.add_layer(&mut pages.disk, Id::random(), linux.disk_pages, stream)?;
        }
        Ok(stored)
    }

    /// Adds a layer with the pages of `stream` that differ from `layers`, and returns how many bytes
    /// it stores. `size` is that of the RAM or disk, in pages. No other layer may have this `id`,
    /// unless it has the same contents.
    pub fn add_layer(
        &self,
        layers: &mut Layers,
        id: Id,
        size: u64,
        stream: impl Read,
    ) -> Result<u64> {
        let parent = self.chain(layers)?;
        let placement = placement_at(layers.0.len());
        let layer = self.write(id, size, placement, |to| to.add_changes(stream, &parent))?;
        if layer.is_empty() {
            self.folder.remove_file(&file_name(&id)).cannot("remove an empty layer")?;
            return Ok(0);
        }
        self.make_room(layers, &parent)?;
        layers.0.push(id);
        Ok(layer.stored_pages() * PAGE)
    }

    pub(crate) fn file(&self, name: &str, access: Access) -> Result<OpenFile> {
        let open = self.open(name)?;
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
        let turn = self.open(name)?;
        turn.file.lock().cannot(action())?;
        if !self.checked.contains(stamp) {
            tracing::debug!(path = open.path, "checking a layer before its first use");
            layer.verify().cannot("trust a layer")?;
            self.checked.insert(stamp);
        }
        Ok(open)
    }

    /// Merges some of `layers`, which `chain` has open, if there is no room for one more.
    fn make_room(&self, layers: &mut Layers, chain: &Chain) -> Result<()> {
        let sizes: Vec<_> = chain.layers().iter().map(Layer::stored_pages).collect();
        let Some(first) = first_to_merge(&sizes) else { return Ok(()) };
        let size = chain.layers().last().expect("there are layers to merge").pages();
        let merged = Layers(layers.0.split_off(first));
        let source = self.chain(&merged)?;
        let id = Id::random();
        self.write(id, size, placement_at(first), |to| to.add_chain(&source))?;
        layers.0.push(id);
        for name in merged.file_names() {
            self.folder.remove_file(&name).cannot("remove a layer")?;
        }
        Ok(())
    }

    fn write(
        &self,
        id: Id,
        size: u64,
        placement: Placement,
        fill: impl FnOnce(&mut LayerWriter) -> ramet_snapshot::Result<()>,
    ) -> Result<Layer> {
        let write = || {
            let name = file_name(&id);
            let mut writer = LayerWriter::new(self.folder.immutable(&name)?, size, placement);
            fill(&mut writer)?;
            let file = writer.finish()?;
            self.checked.insert_new(&file)?;
            Layer::open(file, name)
        };
        write().cannot("store the pages")
    }

    fn open(&self, name: &str) -> Result<OpenFile> {
        let path = self.folder.path.join(name).display().to_string();
        let file = self.folder.read_only(name).cannot(format_args!("open {path}"))?;
        Ok(OpenFile { file, path })
    }
}

fn as_layer(open: &OpenFile) -> Result<Layer> {
    let file = open.file.try_clone().cannot(format_args!("open {}", open.path))?;
    Layer::open(file, open.path.clone()).cannot("use a layer")
}

/// The oldest layer of a chain is laid out so that one mapping covers it.
fn placement_at(position: usize) -> Placement {
    if position == 0 { Placement::InPlace } else { Placement::Packed }
}

/// Merges from the oldest layer that those above it have caught up with. Sizes then fall
/// geometrically up a chain, so a page is rewritten only a few times however many generations pass.
fn first_to_merge(sizes: &[u64]) -> Option<usize> {
    let last_pair = sizes.len().checked_sub(2).filter(|_| sizes.len() >= MAX_LAYERS)?;
    let caught_up = |index: &usize| sizes[*index] <= sizes[index + 1..].iter().sum();
    Some((0..last_pair).find(caught_up).unwrap_or(last_pair))
}

fn file_name(id: &Id) -> String {
    format!("{id}.layer")
}

/// Whether `name` is one that Ramet gives to a layer or a flattened file.
pub fn is_layer_file(name: &str) -> bool {
    matches!(name.split_once('.'), Some((id, "layer" | "flat")) if Id::parse(id).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_stays_short_and_is_seldom_rewritten() {
        let (mut sizes, mut rewritten) = (vec![100_000], 0);
        for _ in 0..1000 {
            if let Some(first) = first_to_merge(&sizes) {
                let merged = sizes.drain(first..).sum();
                sizes.push(merged);
                rewritten += merged;
            }
            sizes.push(10);
            assert!(sizes.len() <= MAX_LAYERS);
        }
        assert_eq!(sizes[0], 100_000, "the base stays shared");
        assert!(rewritten < 20 * 10 * 1000, "{rewritten}");
    }
}
