//! What Ramet reports. `ramet inspect` prints these types as JSON.
#![expect(missing_docs, reason = "docs/commands.md describes each field")]

use std::collections::BTreeMap;
use std::path::PathBuf;

use ramet_memory::RestoreMode;
use serde::{Deserialize, Serialize};

use crate::{CpuPolicy, Name, Policy, Port, State};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VmInfo {
    pub name: Name,
    pub state: State,
    /// Why it is stopped or quarantined.
    pub reason: Option<String>,
    /// Why its disk is waiting, if it is.
    pub waiting: Option<String>,
    pub pid: Option<u32>,
    pub created: String,
    /// A bare VM has none.
    pub image: Option<String>,
    /// The snapshot that it was restored from.
    pub snapshot: Option<Name>,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub max_memory_bytes: u64,
    pub disk_bytes: u64,
    pub generation_id: String,
    /// The folder that holds its CPU files.
    pub cgroup: Option<PathBuf>,
    /// Why it has no cgroup, and how to get one.
    pub uncapped: Option<String>,
    pub cpu: CpuPolicy,
    /// What is enforced on its VMM.
    pub confinement: Vec<String>,
    pub network: Option<Policy>,
    pub requested_ports: Vec<Port>,
    /// As they are bound, while it runs.
    pub ports: Vec<Port>,
    pub restore: Option<RestoreInfo>,
    pub timings_us: BTreeMap<String, u64>,
    /// Filled in by `inspect` and `list`, while it has a VMM.
    pub usage: Option<Usage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RestoreInfo {
    pub requested: RestoreMode,
    pub mode: RestoreMode,
    /// Why `mode` is not what was requested.
    pub fallback: Option<String>,
    pub registration: String,
    /// Whether the last restore kept the process.
    pub rewound: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    pub cpu_us: u64,
    pub throttled_us: u64,
    /// Anonymous memory of the VMM and its guest, which no other VM shares.
    pub private_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    pub name: Name,
    pub parent: Option<Name>,
    pub created: String,
    pub image: Option<String>,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub max_memory_bytes: u64,
    /// The pages of RAM and disk that it added to its parent's.
    pub stored_bytes: u64,
    pub layers: usize,
    /// How long the VM was stopped to take it.
    pub pause_us: u64,
    pub files: Vec<PathBuf>,
    /// What is wrong with it, if it cannot be read.
    pub damaged: Option<String>,
}

/// One finding of `doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Check {
    pub name: String,
    pub ok: bool,
    /// What the host has or, if it is not `ok`, what is missing and the fix.
    pub detail: String,
}

impl Check {
    pub(crate) fn new(name: &str, outcome: Result<impl ToString, impl ToString>) -> Self {
        let ok = outcome.is_ok();
        let detail = outcome.map_or_else(|why| why.to_string(), |what| what.to_string());
        Self { name: name.into(), ok, detail }
    }
}

pub(crate) fn timestamp(time: std::time::SystemTime) -> String {
    // An imported snapshot may claim any time, and the format has four digits for the year.
    humantime::format_rfc3339_seconds(time.min(std::time::SystemTime::now())).to_string()
}

pub(crate) fn micros(duration: std::time::Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}
