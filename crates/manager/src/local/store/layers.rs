//! Chains of layer files in a folder, and keeping them short.

use std::io::Read;

use ramet_snapshot::{Chain, Layer, LayerWriter, PAGE, Placement};
use ramet_vmm::api::{Fd, LayerFile};
use serde::{Deserialize, Serialize};

use super::Folder;
use crate::Result;
use crate::error::Context;
use crate::name::Id;

/// A restore opens and links each layer, so a chain is never longer than this.
pub const MAX_LAYERS: usize = 8;

/// The layers of one RAM or disk, oldest first. Every folder that uses one has a hard link to it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layers(pub Vec<Id>);

impl Layers {
    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(file_name)
    }

    pub fn open(&self, folder: &Folder) -> Result<Chain> {
        self.file_names()
            .map(|name| open_layer(folder, &name))
            .collect::<Result<_>>()
            .map(Chain::new)
    }

    /// For a VMM, which checks them itself.
    pub fn hand_over(&self, folder: &Folder) -> Result<Vec<LayerFile>> {
        self.file_names().map(|name| hand_over(folder, &name)).collect()
    }

    pub fn link(&self, from: &Folder, to: &Folder) -> Result<()> {
        let link = |name: String| to.link_from(from, &name).cannot(format_args!("link {name}"));
        self.file_names().try_for_each(link)
    }

    /// Adds a layer with the pages of `stream` that differ from these layers, which are in `folder`.
    /// Returns how many bytes it stores.
    pub fn add_changes(&mut self, folder: &Folder, pages: u64, stream: impl Read) -> Result<u64> {
        self.add_changes_as(Id::random(), folder, pages, stream)
    }

    /// `id` must be of no layer with other contents.
    pub fn add_changes_as(
        &mut self,
        id: Id,
        folder: &Folder,
        pages: u64,
        stream: impl Read,
    ) -> Result<u64> {
        let placement = if self.0.is_empty() { Placement::InPlace } else { Placement::Packed };
        let parent = self.open(folder)?;
        let layer =
            write_layer(folder, &id, pages, placement, |to| to.add_changes(stream, &parent))?;
        if layer.is_empty() {
            return folder.remove_file(&file_name(&id)).cannot("remove an empty layer").map(|()| 0);
        }
        self.compact(folder, parent.layers())?;
        self.0.push(id);
        Ok(layer.stored_pages() * PAGE)
    }

    /// Makes room for one more layer, by merging some that `layers` has open.
    fn compact(&mut self, folder: &Folder, layers: &[Layer]) -> Result<()> {
        let sizes: Vec<_> = layers.iter().map(Layer::stored_pages).collect();
        let Some(first) = first_to_merge(&sizes) else { return Ok(()) };
        let (merged, id) = (Self(self.0.split_off(first)), Id::random());
        let (chain, pages) = (merged.open(folder)?, layers[layers.len() - 1].pages());
        let placement = if first == 0 { Placement::InPlace } else { Placement::Packed };
        write_layer(folder, &id, pages, placement, |to| to.add_chain(&chain))?;
        self.0.push(id);
        merged.file_names().try_for_each(|name| folder.remove_file(&name)).cannot("remove a layer")
    }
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

fn write_layer(
    folder: &Folder,
    id: &Id,
    pages: u64,
    placement: Placement,
    fill: impl FnOnce(&mut LayerWriter) -> ramet_snapshot::Result<()>,
) -> Result<Layer> {
    let write = || {
        let mut writer = LayerWriter::new(folder.immutable(&file_name(id))?, pages, placement);
        fill(&mut writer)?;
        Layer::open(writer.finish()?, file_name(id))
    };
    write().cannot("store the pages")
}

pub fn open_layer(folder: &Folder, name: &str) -> Result<Layer> {
    let (file, path) = open(folder, name)?;
    Layer::open(file, path).cannot("use a layer")
}

pub fn hand_over(folder: &Folder, name: &str) -> Result<LayerFile> {
    open(folder, name).map(|(file, path)| LayerFile { fd: Fd::new(file), path })
}

fn open(folder: &Folder, name: &str) -> Result<(std::fs::File, String)> {
    let path = folder.path.join(name).display().to_string();
    Ok((folder.read_only(name).cannot(format_args!("open {path}"))?, path))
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
