//! What Ramet keeps in its home folder, apart from VMs: snapshots, image disks and kernels.
//!
//! It rests on folders, `flock` and hard links. An entry is filled out of sight, and published by
//! one rename. Nothing here needs KVM or root. `docs/internals/formats.md` gives the bytes.

pub mod archive;
mod boot_files;
mod checked;
mod collection;
mod error;
mod folder;
pub mod format;
mod layers;
mod manifest;
mod snapshot;
mod spec;
mod staging;
mod store;
pub mod sweep;
#[cfg(test)]
mod tests;

pub use boot_files::BootFileStore;
pub use collection::{Collection, Edition, IfTaken};
pub use error::{Error, Result};
pub use folder::{Folder, names_in};
pub use layers::{Access, LayerFolder, Layers, OpenFile, Pages, is_layer_file};
pub use manifest::Manifest;
pub use snapshot::{Durability, MANIFEST, Snapshot};
pub use spec::{BootFiles, DISK_SIZES, GuestKind, Linux, MAX_VCPUS, Spec};
pub use staging::{Staging, TemporaryFolders};
pub use store::Store;
