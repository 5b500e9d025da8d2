//! Registers each chunk of RAM at most once, and unregisters exactly those that it did.
//!
//! The VM and every vCPU share one registry, and teardown is its `Drop`. So teardown cannot begin
//! while a fault is in flight: whoever handles a fault holds the registry.

use std::ops::Range;
#[cfg(not(test))]
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ramet_snapshot::PAGE;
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
    /// The text of the error that ended the VM.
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

/// Which of a [`Report`]'s costs a registration is part of.
#[derive(Clone, Copy)]
enum When {
    BeforeResume,
    Deferred,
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
        registry.register_eager_pieces()?;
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
            Some(why) => Err(Error::Ended(why.clone())),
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
            absent => self.register(&chunk.piece, absent, When::Deferred),
        }
    }

    /// Like [`Self::fault`], for an address that is only a guess, and so may well be registered.
    pub fn ensure(&self, address: u64) -> Result<()> {
        self.chunk_at(address).map_or(Ok(()), |chunk| self.register_once(chunk, When::Deferred))
    }

    /// Gives up on laziness, for when the hypervisor does not say what it is missing.
    pub fn ensure_all(&self) -> Result<()> {
        self.chunks.iter().try_for_each(|chunk| self.register_once(chunk, When::Deferred))
    }

    /// Registers the RAM among `addresses` while the VM is paused, and returns it in whole pages.
    pub fn register_ahead(&self, addresses: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
        let mut pages = Vec::new();
        for wanted in addresses.iter().filter(|wanted| !wanted.is_empty()) {
            let of = |chunk: &Chunk| chunk.piece.span.addresses();
            let first = self.chunks.partition_point(|chunk| of(chunk).end <= wanted.start);
            for chunk in self.chunks[first..].iter().take_while(|next| of(next).start < wanted.end)
            {
                self.register_once(chunk, When::BeforeResume)?;
                let start = wanted.start.max(of(chunk).start) / PAGE * PAGE;
                pages.push(start..wanted.end.min(of(chunk).end).next_multiple_of(PAGE));
            }
        }
        Ok(pages)
    }

    /// Notes that the host took this long to supply one page.
    pub fn count_first_touch(&self, time: Duration) {
        lock(&self.report).first_touches.add(PAGE, time);
    }

    /// Ends the VM, and stops all of its vCPUs. The first error is the one that they all report.
    pub fn end(&self, error: Error) -> Error {
        let mut failure = lock(&self.failure);
        if let Some(first) = &*failure {
            return Error::Ended(first.clone());
        }
        *failure = Some(error.to_string());
        drop(failure);
        // Recorded first, so a vCPU either sees the failure before it enters, or is interrupted.
        self.mapper.interrupt_vcpus();
        error
    }

    /// Unregisters everything, and registers the eager pieces again. No vCPU may be running.
    pub fn start_over(&self) -> Result<()> {
        for chunk in &self.chunks {
            self.unregister(chunk).map_err(|error| self.fail(error.to_string()))?;
        }
        self.register_eager_pieces()
    }

    fn chunk_at(&self, address: u64) -> Option<&Chunk> {
        let index = self.chunks.partition_point(|chunk| chunk.piece.span.address <= address);
        let chunk = &self.chunks[index.checked_sub(1)?];
        chunk.piece.span.addresses().contains(&address).then_some(chunk)
    }

    fn register_eager_pieces(&self) -> Result<()> {
        let mut chunks = self.chunks.iter().filter(|chunk| chunk.piece.eager.is_some());
        chunks.try_for_each(|chunk| self.register_once(chunk, When::BeforeResume))
    }

    fn register_once(&self, chunk: &Chunk, when: When) -> Result<()> {
        match &mut *lock(&chunk.state) {
            State::Registered { .. } => Ok(()),
            absent => self.register(&chunk.piece, absent, when),
        }
    }

    fn register(&self, piece: &Piece, state: &mut State, when: When) -> Result<()> {
        // A vCPU that waited for a registration that failed must not try it again.
        self.check()?;
        let start = Instant::now();
        let failed = |error| self.fail(format!("{error}, at {:#x}", piece.span.address));
        self.mapper.register(piece).map_err(failed)?;
        let time = start.elapsed();
        *state = State::Registered { late_faults: 0 };
        let report = &mut *lock(&self.report);
        let cost = match when {
            When::BeforeResume => &mut report.before_resume,
            When::Deferred => &mut report.deferred,
        };
        cost.add(piece.bytes(), time);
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

    fn fail(&self, why: String) -> Error {
        self.end(Error::Registration(why))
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
