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
