//! Tar streams to and from file trees: image layers inside the guest, and `cp` on both sides of it.

mod content;
mod entry;
mod error;
mod layer;
mod node;
mod pack;
mod reader;
mod records;
mod replacement;
mod sparse;
mod temporary;
mod unpack;
mod writer;
mod written;

pub use layer::{apply_layer, normalize};
pub use node::read_xattrs;
pub use pack::{pack, pack_root, walk};
pub use replacement::{Method, Replacement};
pub use temporary::{TemporaryFile, is_temporary_name};
pub use unpack::unpack;
/// For fuzzers and tests, which make and read archives entry by entry.
#[cfg(feature = "fuzzing")]
pub use {
    entry::{Entry, Kind},
    reader::Reader,
    writer::Writer,
};
