//! Why a VM cannot be built, or a request to it fails.

use crate::stop::Stop;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Hypervisor(#[from] ramet_hypervisor::Error),
    #[error(transparent)]
    Memory(#[from] ramet_memory::Error),
    #[error(transparent)]
    Snapshot(#[from] ramet_snapshot::Error),
    #[cfg(target_os = "linux")]
    #[error(transparent)]
    Disk(#[from] ramet_devices::DiskError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("cannot boot this kernel: {0}")]
    Kernel(String),
    #[error("{0}")]
    Guest(String),
    #[error("{0}")]
    Refused(&'static str),
    #[error("{0}")]
    Stopped(Stop),
}

impl Error {
    /// An error that ends the VM.
    pub fn fatal(why: impl ToString) -> Self {
        Self::Stopped(Stop::Failed(why.to_string()))
    }
}
