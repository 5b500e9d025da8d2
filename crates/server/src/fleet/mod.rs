//! The sandboxes of one server, and the limits on them. Everything here may block.

mod lifecycle;
mod sandbox;
mod supervisor;
mod templates;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use ramet_manager::Ramet;
use ramet_protocol::service::Service;
use sandbox::Turn;
pub use sandbox::{Keep, Phase, Record, Sandbox, Spec, deadline};
use templates::Templates;
pub use templates::{Listed, Snapshot};
use tokio::sync::Semaphore;

use crate::metrics::Metrics;
use crate::secret::Secret;
use crate::store::{Shelf, Store};
use crate::{Error, Result, Settings};

/// A new guest must answer by a deadline, which a crowd of them that share a few CPUs would miss.
const STARTS_AT_ONCE: usize = 16;

type Sandboxes = BTreeMap<String, Arc<Sandbox>>;

pub struct Fleet {
    pub settings: Settings,
    pub key: Secret,
    pub metrics: Metrics,
    pub templates: Templates,
    ramet: Ramet,
    shelf: Shelf,
    /// Memory is claimed only while this is held, so two requests cannot both take the last of it.
    sandboxes: Mutex<Sandboxes>,
    starts: Semaphore,
    _lock: File,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Fleet {
    pub fn open(ramet: Ramet, settings: Settings, store: Store) -> Result<Self> {
        let fleet = Self {
            templates: Templates::open(&ramet, &settings, store.snapshots)?,
            key: store.key,
            metrics: Metrics::new(),
            shelf: store.sandboxes,
            sandboxes: Mutex::default(),
            starts: Semaphore::new(STARTS_AT_ONCE),
            _lock: store.lock,
            ramet,
            settings,
        };
        fleet.adopt().map(|()| fleet)
    }

    /// Does `work` on a thread of its own, and to its end even if the client goes away.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let fleet = self.clone();
        tokio::task::spawn_blocking(move || work(&fleet)).await.map_err(Error::failed)?
    }

    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>> {
        lock(&self.sandboxes).get(id).filter(is_known).cloned().ok_or_else(|| sandbox::unknown(id))
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.sandboxes).values().filter(is_known).cloned().collect()
    }

    pub fn request(&self, sandbox: &Sandbox, service: &Service) -> Result<UnixStream> {
        self.ramet.request(&sandbox.vm, service).or_else(|_| {
            // It may have been in the middle of a change, or have stopped by itself.
            self.check(sandbox)?;
            self.ramet.request(&sandbox.vm, service).map_err(Error::unreachable)
        })
    }

    /// Takes in all of them or none. A repeated idempotency key gets the first one's sandbox.
    fn admit(&self, records: Vec<Record>) -> Result<Admitted> {
        let mut sandboxes = lock(&self.sandboxes);
        if let Some(key) = records.first().and_then(|record| record.idempotency_key.as_ref()) {
            let mut known = sandboxes.values().map(|sandbox| sandbox.record());
            match known.find(|record| record.idempotency_key.as_ref() == Some(key)) {
                Some(record) if record.phase == Phase::Creating => {
                    let why = "a request with this idempotency key is still under way";
                    return Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, why));
                }
                Some(record) => return Ok(Admitted::Before(record)),
                None => {}
            }
        }
        let most = self.settings.max_sandboxes;
        if sandboxes.len() + records.len() > most {
            return Err(Error::full(format_args!(
                "this server allows {most} sandboxes, and has {}; kill some, or raise --max-sandboxes",
                sandboxes.len()
            )));
        }
        self.find_memory(&sandboxes, records.iter().map(Record::memory_held).sum())?;
        let new = records.into_iter().map(Sandbox::new).collect::<Result<Vec<_>>>()?;
        sandboxes.extend(new.iter().map(|sandbox| (sandbox.id.clone(), sandbox.clone())));
        Ok(Admitted::Now(new))
    }

    fn find_memory(&self, sandboxes: &Sandboxes, wanted: u64) -> Result<()> {
        let held: u64 = sandboxes.values().map(|sandbox| sandbox.record().memory_held()).sum();
        let free = self.settings.max_memory.saturating_sub(held);
        if wanted > free {
            return Err(Error::full(format_args!(
                "this needs {} MiB of memory, and {} MiB are left; kill or pause a sandbox, or \
                 raise --max-total-memory",
                wanted >> 20,
                free >> 20
            )));
        }
        Ok(())
    }

    /// Does `act` with the record changed, and the memory that the change needs claimed.
    fn claiming<T>(
        &self,
        (sandbox, turn): (&Sandbox, &Turn),
        change: impl FnOnce(&mut Record),
        act: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let before = sandbox.record();
        let mut after = Record::clone(&before);
        change(&mut after);
        let sandboxes = lock(&self.sandboxes);
        self.find_memory(&sandboxes, after.memory_held().saturating_sub(before.memory_held()))?;
        sandbox.amend(|record| *record = after);
        drop(sandboxes);
        let outcome =
            act().inspect_err(|_| _ = sandbox.amend(|record| record.clone_from(&before)))?;
        self.update((sandbox, turn), |_| {}).map(|_| outcome)
    }

    fn update(
        &self,
        (sandbox, _): (&Sandbox, &Turn),
        change: impl FnOnce(&mut Record),
    ) -> Result<Arc<Record>> {
        let record = sandbox.amend(change);
        self.shelf.put(&sandbox.id, &*record, record.phase == Phase::Paused).map(|()| record)
    }
}

enum Admitted {
    Now(Vec<Arc<Sandbox>>),
    Before(Arc<Record>),
}

fn is_known(sandbox: &&Arc<Sandbox>) -> bool {
    sandbox.record().phase != Phase::Creating
}
