//! Tar streams to and from file trees: image layers inside the guest, and `cp` on both sides of it.

mod content;
mod entry;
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

use std::io;
use std::path::Path;

pub use entry::{Entry, Kind};
pub use layer::{apply_layer, clean};
pub use node::read_xattrs;
pub use pack::{pack, pack_root, walk};
pub use reader::Reader;
pub use replacement::{Method, Replacement};
pub use temporary::is_temporary_name;
pub use unpack::unpack;
pub use writer::Writer;

/// Names the path that an error is about. It is quoted and escaped, since a guest may have chosen it.
fn about<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{path:?}: {error}"))
    }
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
