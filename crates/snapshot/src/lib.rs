//! The stored format. `docs/internals/formats.md` gives the bytes.
//!
//! RAM and disks are both arrays of pages. A [`Layer`] holds some of them, a [`Chain`] stacks
//! layers into the whole, and a page [`stream`] carries them from one place to another. All other
//! state is kept in [`Sections`].

mod chain;
mod error;
mod file;
mod index;
mod layer;
mod pages;
mod sections;
pub mod stream;
mod writer;

pub use chain::{Chain, Extent, Source};
pub use error::{Error, Result};
pub use layer::Layer;
pub use pages::{BATCH_PAGES, PAGE, PAGE_SIZE, batches, bytes_in, is_zero, runs_by};
pub use sections::{EarlierSection, Section, Sections};
pub use writer::{LayerWriter, Placement};
