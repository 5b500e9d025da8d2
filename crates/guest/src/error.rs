//! What can go wrong while a guest's parts are gathered, in words for the user.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {source}", path.display())]
    File { action: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot run {program}: {source}")]
    Spawn { program: String, source: io::Error },
    #[error("{program} failed: {stderr} ({status})")]
    Program { program: String, status: ExitStatus, stderr: String },
    #[error(
        "this is not a kernel that Ramet can boot: {0}; give an x86-64 bzImage or a PVH ELF file"
    )]
    Kernel(#[from] KernelError),
    #[error("cannot get a guest kernel from apt ({apt}) or from this machine ({host})")]
    NoKernel { apt: Box<Error>, host: Box<Error> },
    #[error("cannot get a newer kernel from apt: {0}")]
    NoUpdate(#[source] Box<Error>),
    #[error("there is no kernel named {0}")]
    NoSuchKernel(String),
    #[error("the guest kernel in {} is damaged; delete that folder", .0.display())]
    DamagedKernel(PathBuf),
    #[error("{} is not a kernel bundle by itself, nor a .deb package", .0.display())]
    UnknownFile(PathBuf),
    #[error("this is not a kernel bundle: {0}")]
    BadBundle(String),
    #[error("none of the packages holds a Linux kernel; give the linux-image package too")]
    NoImage,
    #[error(
        "cannot get a static BusyBox from apt ({0}), and there is none in PATH; install the \
         package busybox-static (on some distributions, busybox)"
    )]
    NoBusyBox(#[source] Box<Error>),
    #[error("cannot make a disk without mke2fs; install the package e2fsprogs")]
    NoMke2fs,
    #[error("apt offers no {0}")]
    NoPackage(String),
    #[error("the kernel's modules are missing; on Ubuntu they are in its linux-modules package")]
    NoModules,
    #[error("the kernel has no {0} driver")]
    NoDriver(String),
    #[error("this BusyBox is not a static program; give the package busybox-static")]
    NotStatic,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Why a file cannot be booted.
#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("it is neither an ELF file nor a bzImage")]
    UnknownFormat,
    #[error("the bzImage is cut short")]
    Truncated,
    #[error("the bzImage is not compressed with zstd, lz4, gzip or xz")]
    UnknownCompression,
    #[error("the bzImage does not unpack ({0})")]
    Corrupt(#[source] io::Error),
    #[error("the bzImage holds no ELF file")]
    NoElfInside,
}

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::File { action, path: path.to_owned(), source }
}

/// Reads a whole file, and names it if that fails.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(cannot("read", path))
}
