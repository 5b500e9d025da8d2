//! The set of sandboxes, and the limits on how many there are and on their memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use ramet_manager::{DiskLimits, ErrorKind, Ramet};
use tokio::sync::Semaphore;

use crate::disk::{self, ReserveCheck};
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::pins::{Pin, Pins};
use crate::record::Record;
use crate::sandbox::{Locked, Sandbox};
use crate::secret::Secret;
use crate::settings::Settings;
use crate::store::{Durability, RecordFolder, Store};
use crate::sync::lock;
use crate::templates::Templates;

/// A new guest must answer by a deadline, which a crowd of them that share a few CPUs would miss.
const MAX_CONCURRENT_STARTS: usize = 16;

pub struct Sandboxes {
    pub settings: Settings,
    pub key: Secret,
    pub metrics: Metrics,
    pub templates: Templates,
    /// For new sandboxes, with the defaults filled in.
    pub disk_limits: DiskLimits,
    pub(super) ramet: Ramet,
    pub(super) folder: RecordFolder<Record>,
    pub(super) start_slots: Semaphore,
    /// The pins that a record which cannot be read may need.
    pub(super) kept_pins: Vec<Pin>,
    reserve_check: ReserveCheck,
    /// Memory is claimed only while this is held, so two requests cannot both take the last of it.
    entries: Mutex<Entries>,
    _home_lock: File,
}

#[derive(Default)]
struct Entries {
    visible: BTreeMap<String, Arc<Sandbox>>,
    /// These count against the limits, and no client knows of them yet.
    starting: BTreeMap<String, Arc<Sandbox>>,
}

pub(super) enum Admitted {
    New(Vec<Arc<Sandbox>>),
    /// An earlier request with the same idempotency key made this one.
    Existing(Arc<Sandbox>),
}

impl Entries {
    fn iter(&self) -> impl Iterator<Item = &Arc<Sandbox>> {
        self.visible.values().chain(self.starting.values())
    }

    fn claimed_memory(&self) -> u64 {
        self.iter().map(|sandbox| sandbox.claimed_memory.load(Relaxed)).sum()
    }
}

impl Sandboxes {
    /// Holds no sandbox yet.
    pub(super) fn new(ramet: Ramet, settings: Settings, store: Store, pins: Pins) -> Result<Self> {
        Ok(Self {
            templates: Templates::open(&ramet, &settings, store.snapshots, pins)?,
            disk_limits: disk::limits(settings.grants.disk, ramet.free_disk_bytes()?),
            key: store.key,
            metrics: Metrics::new(),
            folder: store.sandboxes,
            start_slots: Semaphore::new(MAX_CONCURRENT_STARTS),
            kept_pins: Vec::new(),
            reserve_check: ReserveCheck::default(),
            entries: Mutex::default(),
            _home_lock: store.lock,
            ramet,
            settings,
        })
    }

    /// Does `work` on a thread of its own, and to its end even if the client goes away.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let sandboxes = self.clone();
        tokio::task::spawn_blocking(move || work(&sandboxes)).await.map_err(Error::failed)?
    }

    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>> {
        lock(&self.entries).visible.get(id).cloned().ok_or_else(|| Error::no_such_sandbox(id))
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.entries).visible.values().cloned().collect()
    }

    pub fn claimed_memory(&self) -> u64 {
        lock(&self.entries).claimed_memory()
    }

    /// Waits for any change under way, which may have been its end.
    pub(super) fn lock<'a>(&self, sandbox: &'a Sandbox) -> Result<Locked<'a>> {
        let locked = sandbox.lock();
        self.get(&sandbox.id)?;
        Ok(locked)
    }

    /// Fails if a change is under way, or it has ended.
    pub(super) fn try_lock<'a>(&self, sandbox: &'a Sandbox) -> Option<Locked<'a>> {
        sandbox.try_lock().filter(|_| self.get(&sandbox.id).is_ok())
    }

    /// Takes in all of them or none. Clients see each once it is published.
    pub(super) fn admit(&self, records: Vec<Record>) -> Result<Admitted> {
        let disk_verdict = self.check_disk_reserve();
        let mut entries = lock(&self.entries);
        if let Some(key) = records.first().and_then(|record| record.idempotency_key.as_ref()) {
            let has_key =
                |sandbox: &&Arc<Sandbox>| sandbox.record().idempotency_key.as_ref() == Some(key);
            if let Some(existing) = entries.visible.values().find(has_key) {
                return Ok(Admitted::Existing(existing.clone()));
            }
            if entries.starting.values().find(has_key).is_some() {
                let why = "a request with this idempotency key is still under way";
                return Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, why));
            }
        }
        let count = entries.iter().count();
        if count + records.len() > self.settings.max_sandboxes {
            return Err(Error::limit_reached(format_args!(
                "this server allows {} sandboxes, and has {count}; kill some, or raise {}",
                self.settings.max_sandboxes, self.settings.names.max_sandboxes
            )));
        }
        self.check_memory(&entries, records.iter().map(|new| new.spec.template.memory).sum())?;
        disk_verdict?;
        let new = records.into_iter().map(Sandbox::new).collect::<Result<Vec<_>>>()?;
        entries.starting.extend(new.iter().map(|sandbox| (sandbox.id.clone(), sandbox.clone())));
        Ok(Admitted::New(new))
    }

    pub(super) fn publish(&self, sandbox: &Arc<Sandbox>) {
        let mut entries = lock(&self.entries);
        entries.starting.remove(&sandbox.id);
        entries.visible.insert(sandbox.id.clone(), sandbox.clone());
    }

    /// Removes it, with its VM and its record.
    pub(super) fn remove(&self, sandbox: &Locked, why: &str) -> Result<()> {
        if let Err(error) = self.ramet.remove(&sandbox.vm, true)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error.into());
        }
        let mut entries = lock(&self.entries);
        entries.starting.remove(&sandbox.id);
        entries.visible.remove(&sandbox.id);
        drop(entries);
        tracing::info!(event = "end", sandbox = sandbox.id, why);
        self.folder.remove(&sandbox.id)
    }

    /// Does `act` with at least `bytes` claimed for it, and gives them back if that fails.
    pub(super) fn with_memory<T>(
        &self,
        sandbox: &Locked,
        bytes: u64,
        act: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let entries = lock(&self.entries);
        let before = sandbox.claimed_memory.load(Relaxed);
        self.check_memory(&entries, bytes.saturating_sub(before))?;
        sandbox.claimed_memory.store(bytes.max(before), Relaxed);
        drop(entries);
        act().inspect_err(|_| sandbox.claimed_memory.store(before, Relaxed))
    }

    pub(super) fn check_disk_reserve(&self) -> Result<()> {
        let free_bytes = || Ok(self.ramet.free_disk_bytes()?);
        self.reserve_check.run(self.disk_limits, free_bytes, &self.settings.names)
    }

    /// Stores a change to the record, and makes it only if that works.
    pub(super) fn update(&self, sandbox: &Locked, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut changed = Record::clone(&sandbox.record());
        change(&mut changed);
        self.store(&changed)?;
        sandbox.edit(|record| *record = changed);
        Ok(())
    }

    /// For what has happened to the VM already, which a full disk cannot undo.
    pub(super) fn note(&self, sandbox: &Locked, change: impl FnOnce(&mut Record)) {
        if let Err(error) = self.store(&sandbox.edit(change)) {
            log_failure(sandbox, &error);
        }
    }

    pub(super) fn store(&self, record: &Record) -> Result<()> {
        let durability = match record.paused_at {
            Some(_) => Durability::Synced,
            None => Durability::Unsynced,
        };
        self.folder.put(record, durability)
    }

    fn check_memory(&self, entries: &Entries, wanted: u64) -> Result<()> {
        let free = self.settings.max_memory.saturating_sub(entries.claimed_memory());
        if wanted > free {
            return Err(Error::limit_reached(format_args!(
                "this needs {} MiB of memory, and {} MiB are left; kill or pause a sandbox, or \
                 raise {}",
                wanted >> 20,
                free >> 20,
                self.settings.names.max_memory
            )));
        }
        Ok(())
    }
}

/// For a failure that no client is waiting to hear of.
pub(super) fn log_failure(sandbox: &Sandbox, error: &Error) {
    tracing::error!(event = "error", sandbox = sandbox.id, %error);
}
