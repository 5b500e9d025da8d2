//! The host address range behind a VM's RAM. Each kind of host has its own way to make one.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(target_os = "linux")]
pub use linux::{Mapping, check_address_space};
#[cfg(windows)]
pub use windows::{Backing, Mapping};
