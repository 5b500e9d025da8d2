//! What a Linux guest is made of: the distribution's kernel, an initramfs that holds the agent,
//! the BusyBox root of the `builtin` image, and a blank disk.

mod apt;
mod builtin;
mod compression;
mod disk;
mod initramfs;
mod kernel;
mod modules;
mod program;
mod sources;
mod stock;

use std::io;
use std::path::{Path, PathBuf};

pub use disk::{blank_disk, format_disk};
pub use initramfs::Initramfs;
pub use kernel::unpack_kernel;
pub use stock::Stock;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{program} failed: {why}")]
    Program { program: String, why: String },
    #[error(
        "this is not a kernel that Ramet can boot: {0}; give an x86-64 bzImage or a PVH ELF file"
    )]
    Kernel(String),
    /// Something that the guest needs is not to be had. The text names the fix.
    #[error("{0}")]
    Missing(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { action, path: path.to_owned(), cause }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(cannot("read", path))
}
