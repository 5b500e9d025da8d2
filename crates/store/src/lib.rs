//! What Ramet keeps in its home folder, apart from VMs: snapshots, image disks and kernels.
//!
//! It rests on folders, `flock` and hard links. An entry is filled out of sight, and published by
//! one rename. Nothing here needs KVM or root. `docs/internals/formats.md` gives the bytes.
//!
//! The store needs Linux. The formats of manifests and layer chains build on Windows too.

#[cfg(target_os = "linux")]
pub mod archive;
#[cfg(target_os = "linux")]
mod boot_files;
#[cfg(target_os = "linux")]
mod checked;
#[cfg(target_os = "linux")]
mod collection;
mod error;
#[cfg(target_os = "linux")]
mod folder;
pub mod format;
#[cfg(target_os = "linux")]
mod layer_folder;
mod layers;
mod manifest;
#[cfg(target_os = "linux")]
mod preloaded;
#[cfg(target_os = "linux")]
mod snapshot;
mod spec;
#[cfg(target_os = "linux")]
mod staging;
#[cfg(target_os = "linux")]
mod store;
#[cfg(target_os = "linux")]
pub mod sweep;
#[cfg(all(test, target_os = "linux"))]
mod tests;

pub use error::{Error, Result};
pub use layers::{LayerFiles, Layers, Pages, is_layer_file};
pub use manifest::{MANIFEST, Manifest};
pub use spec::{BootFiles, DISK_SIZES, GuestKind, Linux, MAX_VCPUS, Spec};
#[cfg(target_os = "linux")]
pub use {
    boot_files::BootFileStore,
    collection::{Collection, Edition, IfTaken},
    folder::{Folder, names_in},
    layer_folder::{Access, LayerFolder, OpenFile},
    preloaded::{DiskReads, PreloadLimits, Preloaded},
    snapshot::{Durability, Snapshot},
    staging::{Staging, TemporaryFolders},
    store::Store,
};
