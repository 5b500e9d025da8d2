//! One sandbox: a VM, and what the API knows about it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use jiff::Timestamp;
use ramet_manager::Name;
use ramet_net::Policy;
use serde::{Deserialize, Serialize};

use super::lock;
use super::templates::Template;
use crate::inside::Watchers;
use crate::network::Network;
use crate::secret::{Secret, random_id};
use crate::usage::History;
use crate::{Error, Result};

const DEFAULT_TIMEOUT: u32 = 300;
/// The server holds each sandbox's settings in memory.
const MAX_RECORD: usize = 256 << 10;

pub struct Sandbox {
    pub id: String,
    pub vm: Name,
    pub watchers: Watchers,
    pub history: History,
    record: Mutex<Arc<Record>>,
    /// Held through each change, which may take seconds.
    pub(super) turn: Mutex<()>,
}

/// Proof that the sandbox's turn is held.
pub(super) type Turn<'a> = MutexGuard<'a, ()>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// No client knows of it yet.
    Creating,
    Running,
    Paused,
    /// It has left the fleet.
    Gone,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub phase: Phase,
    pub started: Timestamp,
    /// When it times out or, if it is paused, when it was.
    pub deadline: Timestamp,
    /// Opens its commands and files.
    pub token: Secret,
    /// Opens its ports.
    pub port_token: Secret,
    pub idempotency_key: Option<String>,
    pub spec: Spec,
    /// The size of its disk in bytes, as its VM last gave it.
    #[serde(skip)]
    pub disk: u64,
}

/// What a client chose, and a fork inherits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    /// Where a rewind goes, with this sandbox's own memory and environment.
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

/// What a pause keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    Everything,
    Disk,
}

impl Keep {
    pub fn memory(keep: Option<bool>) -> Self {
        if keep == Some(false) { Self::Disk } else { Self::Everything }
    }
}

pub fn deadline(timeout: Option<u32>) -> Timestamp {
    after(Timestamp::now(), timeout.unwrap_or(DEFAULT_TIMEOUT))
}

fn after(start: Timestamp, seconds: u32) -> Timestamp {
    start.checked_add(jiff::SignedDuration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX)
}

impl Spec {
    pub(super) fn check_size(&self) -> Result<()> {
        if serde_json::to_vec(self).map_err(Error::failed)?.len() > MAX_RECORD {
            return Err(Error::too_large("metadata, environment and rules may hold up to 256 KiB"));
        }
        Ok(())
    }
}

impl Record {
    pub fn new(spec: Spec, timeout: Option<u32>) -> Result<Self> {
        spec.check_size()?;
        Ok(Self {
            id: random_id(),
            phase: Phase::Creating,
            started: Timestamp::now(),
            deadline: deadline(timeout),
            token: Secret::random(),
            port_token: Secret::random(),
            idempotency_key: None,
            spec,
            disk: 0,
        })
    }

    /// When the server next acts on it unasked.
    pub fn due(&self) -> Option<Timestamp> {
        match self.phase {
            Phase::Running => Some(self.deadline),
            Phase::Paused => self.spec.retention.map(|seconds| after(self.deadline, seconds)),
            Phase::Creating | Phase::Gone => None,
        }
    }

    pub fn memory_held(&self) -> u64 {
        match self.phase {
            Phase::Creating | Phase::Running => self.spec.template.memory,
            Phase::Paused | Phase::Gone => 0,
        }
    }
}

impl Sandbox {
    pub(super) fn new(record: Record) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            id: record.id.clone(),
            vm: format!("e2b-{}", record.id).parse()?,
            watchers: Watchers::default(),
            history: History::default(),
            record: Mutex::new(Arc::new(record)),
            turn: Mutex::default(),
        }))
    }

    pub fn record(&self) -> Arc<Record> {
        lock(&self.record).clone()
    }

    pub(super) fn amend(&self, change: impl FnOnce(&mut Record)) -> Arc<Record> {
        let mut record = lock(&self.record);
        change(Arc::make_mut(&mut record));
        record.clone()
    }

    /// Waits for any change under way, which may have been its end.
    pub(super) fn take_turn(&self) -> Result<Turn<'_>> {
        let turn = lock(&self.turn);
        if self.record().phase == Phase::Gone { Err(unknown(&self.id)) } else { Ok(turn) }
    }
}

pub(super) fn unknown(id: &str) -> Error {
    Error::not_found(format_args!("there is no sandbox {id:?}; it may have timed out"))
}
