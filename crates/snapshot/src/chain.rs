//! A stack of layers, read as the one array of pages that it stands for.

use std::ops::Range;

use crate::error::Result;
use crate::layer::Layer;
use crate::pages::{PAGE, bytes_in};

/// Layers from the oldest to the newest. Pages that none lists are zero.
#[derive(Debug, Default)]
pub struct Chain {
    layers: Vec<Layer>,
}

/// Consecutive pages that come from one place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub pages: Range<u64>,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// No layer lists them.
    Absent,
    /// A layer lists them as zero.
    Zero,
    /// They start at byte `offset` of the file of layer `layer`.
    Stored { layer: usize, offset: u64 },
}

impl Extent {
    pub fn is_stored(&self) -> bool {
        matches!(self.source, Source::Stored { .. })
    }

    pub fn count(&self) -> u64 {
        self.pages.end - self.pages.start
    }
}

impl Chain {
    pub fn new(layers: Vec<Layer>) -> Self {
        Self { layers }
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// How many pages have data in some layer, and are not hidden by a layer above it.
    pub fn stored_pages(&self) -> u64 {
        let pages = self.layers.iter().map(Layer::pages).max().unwrap_or(0);
        self.extents(0..pages).filter(Extent::is_stored).map(|extent| extent.count()).sum()
    }

    /// Says where each of `pages` comes from.
    pub fn extents(&self, pages: Range<u64>) -> impl Iterator<Item = Extent> {
        self.extents_above(0, pages)
    }

    /// Like [`Self::extents`], as if the oldest `skip` layers were not there.
    pub fn extents_above(&self, skip: usize, pages: Range<u64>) -> impl Iterator<Item = Extent> {
        let mut rest = pages;
        std::iter::from_fn(move || {
            let extent = (!rest.is_empty()).then(|| self.first_extent(skip, rest.clone()))?;
            rest.start = extent.pages.end;
            Some(extent)
        })
    }

    /// Fills `buffer`, a whole number of pages, from page `first` on. A page that does not match
    /// its hash is an error.
    pub fn read(&self, first: u64, mut buffer: &mut [u8]) -> Result<()> {
        for extent in self.extents(first..first + buffer.len() as u64 / PAGE) {
            let part;
            (part, buffer) = buffer.split_at_mut(bytes_in(extent.count()));
            match extent.source {
                Source::Absent | Source::Zero => part.fill(0),
                Source::Stored { layer, .. } => {
                    self.layers[layer].read(extent.pages.start, part)?
                }
            }
        }
        Ok(())
    }

    fn first_extent(&self, skip: usize, mut pages: Range<u64>) -> Extent {
        for (layer, file) in self.layers.iter().enumerate().skip(skip).rev() {
            let Some(run) = file.run_from(pages.start) else { continue };
            if run.pages().start > pages.start {
                pages.end = pages.end.min(run.pages().start);
                continue;
            }
            pages.end = pages.end.min(run.pages().end);
            let stored = run.offset_of(pages.start).map(|offset| Source::Stored { layer, offset });
            return Extent { pages, source: stored.unwrap_or(Source::Zero) };
        }
        Extent { pages, source: Source::Absent }
    }
}
