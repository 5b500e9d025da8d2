//! What kind of registration a VM got, and what it has cost.

use std::time::Duration;

use super::options::Registration;
use super::plan::{Eager, Piece};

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
    /// Pages that were registered, and that the host had to supply when the guest touched them.
    /// A Windows that has no exit for this supplies them unseen.
    pub first_touches: Cost,
}

/// Calls to the hypervisor, the memory that they covered, and the time that they took.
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
    pub(crate) fn add(&mut self, bytes: u64, time: Duration) {
        self.count += 1;
        self.bytes += bytes;
        self.time += time;
    }
}
