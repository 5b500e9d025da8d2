//! What E2B's API knows about sandboxes and snapshots. The state of a VM is the manager's to know.

use std::collections::BTreeMap;

use jiff::Timestamp;
use ramet_manager::{CpuLimits, DiskLimits, Name};
use ramet_net::Policy;

use crate::error::{Error, Result};
use crate::network::Network;
use crate::pins::Pin;
use crate::secret::{Secret, random_id};

const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
/// The server holds each sandbox's settings in memory.
const MAX_SPEC_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Record {
    pub id: String,
    pub started: Timestamp,
    /// When it times out.
    pub deadline: Timestamp,
    /// While this is set, its time-out is off and its retention counts. It also tells a VM that was
    /// shut down for a pause from one that ended by itself.
    pub paused_at: Option<Timestamp>,
    /// Opens its commands and files.
    pub token: Secret,
    /// Opens its ports.
    pub port_token: Secret,
    pub idempotency_key: Option<String>,
    pub spec: Spec,
    /// What its VM was last given, if that is known.
    pub limits: Option<Limits>,
}

/// What a client chose, and a fork inherits.
#[derive(Clone)]
pub struct Spec {
    /// What it was created from, with its own memory and environment.
    pub created_from: Template,
    /// The same, or else what it was last rewound to.
    pub template: Template,
    pub metadata: BTreeMap<String, String>,
    pub network: Network,
    pub policy: Option<Policy>,
    /// Without one, it is killed.
    pub pause_on_timeout: Option<Keep>,
    pub resume_on_traffic: bool,
    /// For how many seconds it may stay paused.
    pub retention: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    pub cpu: CpuLimits,
    pub disk: DiskLimits,
}

/// What a pause keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Everything,
    Disk,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    pub name: String,
    pub snapshot: Pin,
    pub cpus: u8,
    pub memory: u64,
    pub env: BTreeMap<String, String>,
}

/// One that a client made. Its template's name is its id.
#[derive(Clone)]
pub struct Snapshot {
    pub template: Template,
    pub name: Option<String>,
    pub sandbox: String,
    pub created: Timestamp,
}

impl Record {
    pub fn new(spec: Spec, timeout: Option<u32>, limits: Limits) -> Result<Self> {
        spec.check_size()?;
        Ok(Self {
            id: random_id(),
            started: Timestamp::now(),
            deadline: deadline(timeout),
            paused_at: None,
            token: Secret::random(),
            port_token: Secret::random(),
            idempotency_key: None,
            spec,
            limits: Some(limits),
        })
    }

    /// When it times out or, if it is paused, when its retention ends.
    pub fn expiry(&self) -> Option<Timestamp> {
        match self.paused_at {
            None => Some(self.deadline),
            Some(paused_at) => self.spec.retention.map(|seconds| after(paused_at, seconds)),
        }
    }
}

impl Spec {
    pub fn check_size(&self) -> Result<()> {
        let from_client = (&self.metadata, &self.template.env, &self.network, &self.policy);
        if serde_json::to_vec(&from_client).map_err(Error::failed)?.len() > MAX_SPEC_BYTES {
            return Err(Error::too_large("metadata, environment and rules may hold up to 256 KiB"));
        }
        Ok(())
    }
}

impl Keep {
    /// From a request's `memory` field.
    pub fn from_memory_field(memory: Option<bool>) -> Self {
        if memory == Some(false) { Self::Disk } else { Self::Everything }
    }
}

impl Snapshot {
    pub fn id(&self) -> &str {
        &self.template.name
    }
}

/// What the manager calls the VM of a sandbox, or a client's snapshot.
pub fn manager_name(id: &str) -> Result<Name> {
    Ok(format!("e2b-{id}").parse()?)
}

pub fn deadline(timeout: Option<u32>) -> Timestamp {
    after(Timestamp::now(), timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
}

fn after(start: Timestamp, seconds: u32) -> Timestamp {
    start.checked_add(jiff::SignedDuration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX)
}
