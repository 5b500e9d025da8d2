//! Chains of layers: naming their files, adding to them, and keeping them short.

use std::fs::File;
use std::io::{self, Read};

use ramet_core::Id;
use ramet_snapshot::{Chain, Layer, LayerWriter, PAGE, Placement};

use crate::error::{Context, Result};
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
}

/// A place that holds layer files.
pub trait LayerFiles: Sized {
    /// Opens a layer to read from.
    fn open(&self, name: &str) -> Result<Layer>;

    /// A new file, open for reading and writing.
    fn create(&self, name: &str) -> io::Result<File>;

    /// Is told of a file from [`Self::create`] once it is complete.
    fn written(&self, file: &File) -> io::Result<()>;

    fn remove(&self, name: &str) -> io::Result<()>;

    /// Opens layers to read from.
    fn chain(&self, layers: &Layers) -> Result<Chain> {
        layers.file_names().map(|name| self.open(&name)).collect::<Result<_>>().map(Chain::new)
    }

    /// Stores a chain from elsewhere as one layer. `size` is that of the RAM or disk, in pages.
    fn copy_chain(&self, chain: &Chain, size: u64) -> Result<Layers> {
        let id = Id::random();
        write(self, id, size, placement_at(0), |to| to.add_chain(chain))?;
        Ok(Layers(vec![id]))
    }

    /// Adds a layer to each of `pages`, from a page stream of RAM and then one of the disk.
    /// Returns how many bytes they store.
    fn add_changes(&self, pages: &mut Pages, spec: &Spec, mut stream: impl Read) -> Result<u64> {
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
    fn add_layer(&self, layers: &mut Layers, id: Id, size: u64, stream: impl Read) -> Result<u64> {
        let parent = self.chain(layers)?;
        let placement = placement_at(layers.0.len());
        let layer = write(self, id, size, placement, |to| to.add_changes(stream, &parent))?;
        if layer.is_empty() {
            self.remove(&file_name(&id)).cannot("remove an empty layer")?;
            return Ok(0);
        }
        make_room(self, layers, &parent)?;
        layers.0.push(id);
        Ok(layer.stored_pages() * PAGE)
    }
}

/// Merges some of `layers`, which `chain` has open, if there is no room for one more.
fn make_room(files: &impl LayerFiles, layers: &mut Layers, chain: &Chain) -> Result<()> {
    let sizes: Vec<_> = chain.layers().iter().map(Layer::stored_pages).collect();
    let Some(first) = first_to_merge(&sizes) else { return Ok(()) };
    let size = chain.layers().last().expect("there are layers to merge").pages();
    let merged = Layers(layers.0.split_off(first));
    let source = files.chain(&merged)?;
    let id = Id::random();
    write(files, id, size, placement_at(first), |to| to.add_chain(&source))?;
    layers.0.push(id);
    for name in merged.file_names() {
        files.remove(&name).cannot("remove a layer")?;
    }
    Ok(())
}

fn write(
    files: &impl LayerFiles,
    id: Id,
    size: u64,
    placement: Placement,
    fill: impl FnOnce(&mut LayerWriter) -> ramet_snapshot::Result<()>,
) -> Result<Layer> {
    let write = || {
        let name = file_name(&id);
        let mut writer = LayerWriter::new(files.create(&name)?, size, placement);
        fill(&mut writer)?;
        let file = writer.finish()?;
        files.written(&file)?;
        Layer::open(file, name)
    };
    write().cannot("store the pages")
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

pub(crate) fn file_name(id: &Id) -> String {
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
