//! The emulated host: the calls of [`ramet_node::Host`], carried out by another `ramet` inside QEMU.

pub mod client;
pub mod service;
