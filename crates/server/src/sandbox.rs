//! One sandbox, as the running server holds it.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};

use jiff::Timestamp;
use ramet_manager::Name;

use crate::channel::Channel;
use crate::error::Result;
use crate::record::{Record, manager_name};
use crate::sync::{lock, try_lock};
use crate::usage::History;

pub struct Sandbox {
    pub id: String,
    pub vm: Name,
    /// The watches that clients poll, by id.
    pub watchers: tokio::sync::Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Watcher>>>>,
    pub history: History,
    /// The bytes of RAM that count against the server's limit for it.
    pub claimed_memory: AtomicU64,
    /// The size of its disk, as its VM last gave it.
    pub disk_bytes: AtomicU64,
    /// Set while a pause or a kill that its time-out called for has yet to succeed.
    pub retry: Mutex<Option<Retry>>,
    record: Mutex<Arc<Record>>,
    /// Held through each change, which may take seconds.
    changing: Mutex<()>,
}

/// A sandbox that nothing else can change meanwhile.
pub struct Locked<'a> {
    sandbox: &'a Sandbox,
    _guard: MutexGuard<'a, ()>,
}

#[derive(Clone, Copy)]
pub struct Retry {
    pub at: Timestamp,
    pub failures: u32,
}

/// A watch on a folder in the guest.
pub struct Watcher {
    pub channel: Channel,
    /// A poll sends a mark, which comes back after all earlier changes. These have not come back.
    pub marks_in_flight: usize,
}

impl Sandbox {
    pub fn new(record: Record) -> Result<Arc<Self>> {
        let memory = if record.paused_at.is_some() { 0 } else { record.spec.template.memory };
        Ok(Arc::new(Self {
            id: record.id.clone(),
            vm: manager_name(&record.id)?,
            watchers: Default::default(),
            history: History::default(),
            claimed_memory: memory.into(),
            disk_bytes: AtomicU64::new(0),
            retry: Mutex::default(),
            record: Mutex::new(Arc::new(record)),
            changing: Mutex::default(),
        }))
    }

    pub fn record(&self) -> Arc<Record> {
        lock(&self.record).clone()
    }

    /// Waits for any change under way.
    pub fn lock(&self) -> Locked<'_> {
        Locked { sandbox: self, _guard: lock(&self.changing) }
    }

    pub fn try_lock(&self) -> Option<Locked<'_>> {
        Some(Locked { sandbox: self, _guard: try_lock(&self.changing)? })
    }
}

impl Locked<'_> {
    /// Changes the record in memory only.
    pub fn edit(&self, change: impl FnOnce(&mut Record)) -> Arc<Record> {
        let mut record = lock(&self.sandbox.record);
        change(Arc::make_mut(&mut record));
        record.clone()
    }
}

impl std::ops::Deref for Locked<'_> {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        self.sandbox
    }
}
