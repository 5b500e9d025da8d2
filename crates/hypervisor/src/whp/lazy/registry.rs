//! Registers each chunk of RAM at most once, and unregisters exactly those that it did.
//!
//! The VM and every vCPU share one registry, and teardown is its `Drop`. So teardown cannot begin
//! while a fault is in flight: whoever handles a fault holds the registry.

#[cfg(not(test))]
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

#[cfg(test)]
use shuttle::sync::{Mutex, MutexGuard};

use super::plan::Piece;
use super::report::Report;
use crate::{Error, Result};

/// How much is registered for one fault.
pub const CHUNK: u64 = 2 << 20;

/// The back end's part.
pub trait Mapper {
    fn register(&self, piece: &Piece) -> Result<()>;

    fn unregister(&self, piece: &Piece) -> Result<()>;

    /// Makes every vCPU leave the guest, or else not enter it the next time.
    fn interrupt_vcpus(&self);
}

pub struct Registry<M: Mapper> {
    mapper: M,
    /// In order of address. An eager piece is one chunk, whatever its size.
    chunks: Vec<Chunk>,
    /// How many faults on a registered chunk can be put down to races.
    max_late_faults: u32,
    report: Mutex<Report>,
    failure: Mutex<Option<String>>,
}

struct Chunk {
    piece: Piece,
    /// Held during registration, so that vCPUs that fault meanwhile wait for its result.
    state: Mutex<State>,
}

enum State {
    Absent,
    Registered { late_faults: u32 },
}

impl<M: Mapper> Registry<M> {
    /// Registers the eager pieces of `plan`.
    pub fn new(mapper: M, plan: &[Piece], vcpus: u8) -> Result<Self> {
        let chunk = |piece| Chunk { piece, state: Mutex::new(State::Absent) };
        let registry = Self {
            mapper,
            chunks: plan.iter().flat_map(cut).map(chunk).collect(),
            // A vCPU that lost the race faults once. The rest is slack.
            max_late_faults: 4 * u32::from(vcpus),
            report: Mutex::new(Report::of(plan)),
            failure: Mutex::new(None),
        };
        registry.register_all(|piece| piece.eager.is_some())?;
        Ok(registry)
    }

    pub fn mapper(&self) -> &M {
        &self.mapper
    }

    pub fn report(&self) -> Report {
        *lock(&self.report)
    }

    /// A vCPU asks this before each entry to the guest.
    pub fn check(&self) -> Result<()> {
        match &*lock(&self.failure) {
            Some(why) => Err(Error::Registration(why.clone())),
            None => Ok(()),
        }
    }

    /// Whether `address` is RAM, registered or not. A write to read-only RAM is an error.
    pub fn is_ram(&self, address: u64, write: bool) -> Result<bool> {
        match self.chunk_at(address) {
            Some(chunk) if write && !chunk.piece.writable => Err(Error::ReadOnly(address)),
            chunk => Ok(chunk.is_some()),
        }
    }

    /// Handles the hypervisor's report that RAM at `address` is not registered. After `Ok` it is, and
    /// the access is to be retried. Anything but RAM is left alone.
    pub fn fault(&self, address: u64) -> Result<()> {
        let Some(chunk) = self.chunk_at(address) else { return Ok(()) };
        match &mut *lock(&chunk.state) {
            State::Registered { late_faults } if *late_faults == self.max_late_faults => {
                Err(self.fail(format!("the guest keeps faulting at {address:#x} all the same")))
            }
            State::Registered { late_faults } => {
                *late_faults += 1;
                Ok(())
            }
            absent => self.register(&chunk.piece, absent),
        }
    }

    /// Like [`Self::fault`], for an address that is only a guess, and so may well be registered.
    pub fn ensure(&self, address: u64) -> Result<()> {
        self.chunk_at(address).map_or(Ok(()), |chunk| self.register_once(chunk))
    }

    /// Gives up on laziness, for when the hypervisor does not say what it is missing.
    pub fn ensure_all(&self) -> Result<()> {
        self.register_all(|_| true)
    }

    /// Unregisters everything, and registers the eager pieces again. No vCPU may be running.
    pub fn start_over(&self) -> Result<()> {
        for chunk in &self.chunks {
            self.unregister(chunk).map_err(|error| self.fail(error.to_string()))?;
        }
        self.register_all(|piece| piece.eager.is_some())
    }

    fn chunk_at(&self, address: u64) -> Option<&Chunk> {
        let index = self.chunks.partition_point(|chunk| chunk.piece.span.address <= address);
        let chunk = &self.chunks[index.checked_sub(1)?];
        chunk.piece.span.addresses().contains(&address).then_some(chunk)
    }

    fn register_all(&self, wanted: impl Fn(&Piece) -> bool) -> Result<()> {
        let mut chunks = self.chunks.iter().filter(|chunk| wanted(&chunk.piece));
        chunks.try_for_each(|chunk| self.register_once(chunk))
    }

    fn register_once(&self, chunk: &Chunk) -> Result<()> {
        match &mut *lock(&chunk.state) {
            State::Registered { .. } => Ok(()),
            absent => self.register(&chunk.piece, absent),
        }
    }

    fn register(&self, piece: &Piece, state: &mut State) -> Result<()> {
        // A vCPU that waited for a registration that failed must not try it again.
        self.check()?;
        let start = Instant::now();
        let failed = |error| self.fail(format!("{error}, at {:#x}", piece.span.address));
        self.mapper.register(piece).map_err(failed)?;
        let time = start.elapsed();
        *state = State::Registered { late_faults: 0 };
        let report = &mut *lock(&self.report);
        let cost = match piece.eager {
            Some(_) => &mut report.before_resume,
            None => &mut report.deferred,
        };
        cost.add(piece, time);
        Ok(())
    }

    fn unregister(&self, chunk: &Chunk) -> Result<()> {
        let mut state = lock(&chunk.state);
        if let State::Registered { .. } = *state {
            self.mapper.unregister(&chunk.piece)?;
            *state = State::Absent;
        }
        Ok(())
    }

    /// Ends the VM. The first failure is the one that every vCPU reports.
    fn fail(&self, why: String) -> Error {
        let why = lock(&self.failure).get_or_insert(why).clone();
        // Recorded first, so a vCPU either sees the failure before it enters, or is interrupted.
        self.mapper.interrupt_vcpus();
        Error::Registration(why)
    }
}

impl<M: Mapper> Drop for Registry<M> {
    fn drop(&mut self) {
        // The mapper is dropped next, and destroying its VM removes whatever was refused here.
        for chunk in &self.chunks {
            _ = self.unregister(chunk);
        }
    }
}

/// Cuts a lazy piece at every multiple of [`CHUNK`].
fn cut(piece: &Piece) -> impl Iterator<Item = Piece> {
    let mut rest = piece.span.addresses();
    std::iter::from_fn(move || {
        let end = match piece.eager {
            Some(_) => rest.end,
            None => (rest.start + 1).next_multiple_of(CHUNK).min(rest.end),
        };
        (!rest.is_empty()).then(|| piece.part(std::mem::replace(&mut rest.start, end)..end))
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

#[cfg(test)]
#[path = "interleavings.rs"]
mod interleavings;
