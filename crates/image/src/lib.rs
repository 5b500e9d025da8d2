//! Where images come from: registries, OCI layouts, `docker save` archives and plain root file systems.
//!
//! Everything blocks and streams. No layer is unpacked or stored here, and none is delivered to its
//! end without its digests having been checked.

mod compression;
mod credentials;
mod digest;
mod error;
mod image;
mod local;
mod name_service;
mod oci;
mod progress;
mod reference;
mod registry;

pub use credentials::{Credentials, docker_credentials};
pub use digest::Digest;
pub use error::{Error, Result};
pub use image::{Image, Layer};
pub use name_service::{home_folder, is_static_binary};
pub use oci::{Config, Descriptor, MANIFEST_TYPE, Manifest};
pub use progress::ProgressReader;
pub use reference::{Reference, Source};
pub use registry::Registry;
