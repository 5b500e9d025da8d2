//! What Ramet reports. `ramet inspect` prints these types as JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use ramet_cgroup::CpuPolicy;
use ramet_core::{Advice, Name, Result};
use ramet_devices::DiskLimits;
use ramet_hypervisor::CpuModel;
use ramet_memory::RestoreMode;
use ramet_net::{Policy, Port};
use ramet_vmm::machine::Stop;
use serde::{Deserialize, Serialize};

use crate::state::State;

/// A VM. `docs/reference/commands.md` describes each field.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VmInfo {
    pub name: Name,
    pub state: State,
    /// Why it is stopped, quarantined or damaged.
    pub reason: Option<String>,
    /// Why its disk is waiting, if it is.
    pub waiting: Option<String>,
    /// What is wrong with its files, if anything is. It may be usable all the same.
    pub damaged: Option<String>,
    pub pid: Option<u32>,
    pub created: String,
    /// A bare VM has none.
    pub image: Option<String>,
    /// The snapshot that it was restored from.
    pub snapshot: Option<Name>,
    pub cpus: u8,
    pub cpu_model: CpuModel,
    pub memory_bytes: u64,
    pub max_memory_bytes: u64,
    pub disk_bytes: u64,
    pub disk_limits: DiskLimits,
    /// Whether it boots the kernel that Ramet provides.
    pub stock_kernel: bool,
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

impl VmInfo {
    /// All that can be said of a VM whose record cannot be read.
    pub(crate) fn unreadable(name: Name, pid: Option<u32>, cause: String) -> Self {
        Self {
            name,
            state: State::Damaged,
            reason: Some(cause.clone()),
            waiting: None,
            damaged: Some(cause),
            pid,
            created: timestamp(SystemTime::UNIX_EPOCH),
            image: None,
            snapshot: None,
            cpus: 0,
            cpu_model: CpuModel::default(),
            memory_bytes: 0,
            max_memory_bytes: 0,
            disk_bytes: 0,
            disk_limits: DiskLimits::default(),
            stock_kernel: false,
            generation_id: String::new(),
            cgroup: None,
            uncapped: None,
            cpu: CpuPolicy { weight: 0, period_us: 0, quota_us: 0, burst_us: 0, cpus: None },
            confinement: Vec::new(),
            network: None,
            requested_ports: Vec::new(),
            ports: Vec::new(),
            restore: None,
            timings_us: BTreeMap::new(),
            usage: None,
        }
    }
}

/// How a VM was last restored.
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

/// What a VMM has used of the host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    pub cpu_us: u64,
    pub throttled_us: u64,
    /// Anonymous memory of the VMM and its guest, which no other VM shares.
    pub private_bytes: u64,
}

/// A snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    pub name: Name,
    pub parent: Option<Name>,
    pub created: String,
    pub image: Option<String>,
    pub cpus: u8,
    pub cpu_model: CpuModel,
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

impl SnapshotInfo {
    /// All that can be said of a snapshot whose manifest cannot be read.
    pub(crate) fn unreadable(name: Name, cause: String) -> Self {
        Self {
            name,
            parent: None,
            created: timestamp(SystemTime::UNIX_EPOCH),
            image: None,
            cpus: 0,
            cpu_model: CpuModel::default(),
            memory_bytes: 0,
            max_memory_bytes: 0,
            stored_bytes: 0,
            layers: 0,
            pause_us: 0,
            files: Vec::new(),
            damaged: Some(cause),
        }
    }
}

/// How a throwaway VM ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ending {
    /// Why it had stopped before it was removed, if it had, and could say.
    pub stop: Option<Stop>,
    /// The last lines in the logs of its VMM and its helpers, and on its console if Linux panicked.
    /// Normally there are none.
    pub log: String,
}

/// One finding of `doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Check {
    pub name: String,
    pub ok: bool,
    /// What the host has or, if it is not `ok`, what is missing and the fix.
    pub detail: String,
    /// The fix, where each interface words it for itself.
    pub advice: Option<Advice>,
}

impl Check {
    #[doc(hidden)]
    pub fn new(name: &str, outcome: Result<impl ToString>) -> Self {
        let name = name.into();
        match outcome {
            Ok(found) => Self { name, ok: true, detail: found.to_string(), advice: None },
            Err(error) => {
                Self { name, ok: false, detail: error.to_string(), advice: error.advice().cloned() }
            }
        }
    }
}

/// In RFC 3339 form.
pub fn timestamp(time: SystemTime) -> String {
    // An imported snapshot may claim any time, and the format has four digits for the year.
    humantime::format_rfc3339_seconds(time.min(SystemTime::now())).to_string()
}
