//! What Ramet keeps on disk: folders, `flock`, and publication by rename.

mod folder;
mod layers;
mod shelf;
mod snapshot;

pub use folder::{Folder, names_in};
pub use layers::Layers;
pub use shelf::{Edition, MANIFEST, Shelf, Staging, read_manifest, write_manifest};
pub use snapshot::{BootFiles, DISK_SIZES, Linux, Manifest, Pages, Snapshot, Spec};
