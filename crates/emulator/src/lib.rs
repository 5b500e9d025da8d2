//! The emulated host: one QEMU machine whose CPU has hardware virtualization, with Ramet inside.
//!
//! An [`Emulator`] starts the host on first use and opens streams to its agent. A detached
//! supervisor process owns QEMU and ends it when it is idle. An emulator is no security boundary.

mod channel;
mod client;
mod folder;
mod greeting;
mod launch;
mod machine;
mod monitor;
mod process;
mod root;
mod supervisor;
mod tsc;
mod version;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use channel::{Channel, Run};
pub use client::Emulator;
pub use greeting::Status;
pub use machine::{Machine, Spec};
use ramet_guest::Stock;
pub use supervisor::supervise;
pub use version::{Version, VersionMismatch};

/// QEMU is most reliable with one CPU.
pub const DEFAULT_CPUS: u8 = 1;
pub const DEFAULT_MEMORY: u64 = 4 << 30;
pub const DEFAULT_IDLE: Duration = Duration::from_secs(300);

/// How to start the host. One that is already running keeps what it was started with.
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds the host's disk, socket and logs.
    pub folder: PathBuf,
    pub stock: Stock,
    /// Supervises the host from outside, and is `/bin/ramet` inside.
    pub ramet_binary: PathBuf,
    pub cpus: u32,
    /// In bytes.
    pub memory: u64,
    /// How long the host outlives its last stream, if it runs no VM.
    pub idle: Duration,
    /// Each is a file here, and its absolute path inside.
    pub extra_files: Vec<(PathBuf, PathBuf)>,
}

impl Config {
    pub fn new(folder: PathBuf, stock: Stock, ramet_binary: PathBuf) -> Self {
        let (cpus, memory, idle) = (DEFAULT_CPUS.into(), DEFAULT_MEMORY, DEFAULT_IDLE);
        Self { folder, stock, ramet_binary, cpus, memory, idle, extra_files: Vec::new() }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("the emulated host {what}{logs}")]
    Host { what: String, logs: String },
    #[error(
        "the emulated host runs another build of Ramet, and is in use; \
         `ramet host stop` shuts it down, with its VMs"
    )]
    Stale,
    #[error(transparent)]
    Version(#[from] VersionMismatch),
    /// The agent's reason for not serving a request.
    #[error("in the emulated host: {0}")]
    Refused(String),
    #[error(transparent)]
    Guest(#[from] ramet_guest::Error),
}

fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { action, path: path.to_owned(), cause }
}
