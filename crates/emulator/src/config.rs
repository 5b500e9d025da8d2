//! The settings that a host is started with.

use std::path::PathBuf;
use std::time::Duration;

use ramet_guest::GuestAssets;

/// With more, both QEMU 7.2 and QEMU 10.0 lose a guest now and then under load.
pub const DEFAULT_CPUS: u8 = 1;
pub const DEFAULT_MEMORY: u64 = 4 << 30;
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// How to start the host. One that is already running keeps what it was started with.
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds the host's disk, socket and logs.
    pub folder: PathBuf,
    /// The host boots the same kernel and agent as a guest does.
    pub assets: GuestAssets,
    /// Supervises the host from outside, and is `/bin/ramet` inside.
    pub ramet_binary: PathBuf,
    pub cpus: u32,
    /// In bytes.
    pub memory: u64,
    /// How long the host outlives its last stream, if it runs no VM.
    pub idle_timeout: Duration,
    /// Each is a file here, and its absolute path inside.
    pub extra_files: Vec<(PathBuf, PathBuf)>,
}

impl Config {
    pub fn new(folder: PathBuf, assets: GuestAssets, ramet_binary: PathBuf) -> Self {
        Self {
            folder,
            assets,
            ramet_binary,
            cpus: DEFAULT_CPUS.into(),
            memory: DEFAULT_MEMORY,
            idle_timeout: DEFAULT_IDLE_TIMEOUT,
            extra_files: Vec::new(),
        }
    }
}
