//! One VM.
//!
//! [`machine`] is the board and its vCPUs, on any hypervisor. [`process`] is the Linux process that
//! runs one machine from the descriptors it is handed, and [`api`] is how the manager talks to it.

#[cfg(target_os = "linux")]
pub mod api;
pub mod machine;
#[cfg(target_os = "linux")]
pub mod process;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Hypervisor(#[from] ramet_hypervisor::Error),
    #[error(transparent)]
    Memory(#[from] ramet_memory::Error),
    #[error(transparent)]
    Snapshot(#[from] ramet_snapshot::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("cannot boot this kernel: {0}")]
    Kernel(String),
    #[error("{0}")]
    Guest(String),
    #[error("{0}")]
    Refused(&'static str),
    #[error("{0}")]
    Stopped(machine::Stop),
}
