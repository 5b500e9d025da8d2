//! What a Linux guest is made of: the distribution's kernel, an initramfs that holds the agent,
//! the BusyBox root of the `builtin` image, and a blank disk.

mod agent;
mod apt;
mod assets;
mod builtin;
mod bundle;
mod busybox;
mod cache;
mod compression;
mod disk;
mod error;
mod initramfs;
mod kernel;
mod modules;
mod package;
mod program;
mod release;
mod sources;

pub use assets::{GuestAssets, agent_digest, initramfs_without_modules};
pub use cache::{CachedKernel, KernelCache, Origin};
pub use disk::{blank_disk, format_disk};
pub use error::{Error, KernelError, Result};
pub use initramfs::Initramfs;
pub use kernel::unpack_kernel;
pub use release::Release;
