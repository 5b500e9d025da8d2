//! When guest memory is registered with the hypervisor: all before the guest runs, or lazily.
//!
//! [`plan`] decides which ranges may wait for their first touch, and [`Registry`] carries that out
//! for a back end that can retry the access. `docs/windows.md` has the rules.

mod plan;
mod registry;

use std::ops::Range;
use std::time::Duration;

pub use plan::{Eager, LOW_PREFIX, Origin, Piece, plan};
pub use registry::{CHUNK, Mapper, Registry};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Registration {
    #[default]
    Eager,
    Lazy,
}

/// How a VM's RAM is to be registered. Ranges are guest-physical, and grow to whole pages.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub registration: Registration,
    /// Whether all of RAM has been made resident, which says that first touches must be cheap.
    pub prefaulted: bool,
    /// What a device holds in place behind the VMM's back.
    pub pinned: Vec<Range<u64>>,
    /// What the hypervisor reads or writes by itself, with no exit on which to register it.
    pub hypervisor_accessed: Vec<Range<u64>>,
    /// Where a guest's write ends the VM with [`crate::Error::ReadOnly`].
    pub read_only: Vec<Range<u64>>,
}

/// How a VM's RAM has been registered so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Lazy if any range is.
    pub registration: Registration,
    /// Why none is, when lazy registration was asked for.
    pub fallback: Option<Eager>,
    pub before_resume: Cost,
    /// What was put off into the guest's execution.
    pub deferred: Cost,
}

/// Calls that registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub count: u64,
    pub bytes: u64,
    pub time: Duration,
}

impl Report {
    /// The report of a plan of which nothing is registered yet.
    pub(crate) fn of(plan: &[Piece]) -> Self {
        if plan.iter().any(|piece| piece.eager.is_none()) {
            return Self { registration: Registration::Lazy, ..Self::default() };
        }
        let why = plan.last().and_then(|piece| piece.eager);
        Self { fallback: why.filter(|why| *why != Eager::AskedFor), ..Self::default() }
    }
}

impl Cost {
    pub(crate) fn add(&mut self, piece: &Piece, time: Duration) {
        self.count += 1;
        self.bytes += piece.bytes();
        self.time += time;
    }
}
