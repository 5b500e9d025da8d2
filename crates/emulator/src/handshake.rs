//! What callers and the supervisor say to each other before a stream begins.
//!
//! They may be different builds, so these types are only ever added to, at the end of their enums.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize};

use crate::version::Version;

/// A caller's first message. `Status` and `Stop` work between any two versions.
#[derive(Debug, Serialize, Deserialize)]
pub enum Hello {
    /// The version comes last, where a supervisor of the first release overlooks it.
    Stream(Build, #[serde(deserialize_with = "version_if_sent")] Version),
    Status,
    Stop,
}

/// A supervisor that is ending hangs up instead, and the caller starts another.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// How a supervisor of the first release admits a stream.
    AdmittedByFirstRelease,
    /// The host runs another build, and has work that a restart would lose.
    OtherBuildInUse,
    Status(Status),
    /// The supervisor's version. The stream is admitted if it is also the caller's.
    Version(Version),
}

fn version_if_sent<'de, D: Deserializer<'de>>(rest: D) -> Result<Version, D::Error> {
    Ok(Version::deserialize(rest).unwrap_or(Version::FIRST))
}

/// A running host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// The supervisor's process id.
    pub pid: u32,
    pub cpus: u32,
    /// In bytes.
    pub memory: u64,
    pub streams: usize,
}

/// Tells one `ramet` binary from another without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    length: u64,
    modified: (i64, i64),
}

impl Build {
    pub fn of(binary: &Path) -> io::Result<Self> {
        let file = binary.metadata()?;
        Ok(Self { length: file.len(), modified: (file.mtime(), file.mtime_nsec()) })
    }
}
