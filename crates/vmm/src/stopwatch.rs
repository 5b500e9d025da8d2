//! Times the phases of a launch.

use std::time::{Duration, Instant};

/// Microseconds by phase.
pub type Timings = Vec<(String, u64)>;

#[derive(Clone, Debug)]
pub struct Stopwatch {
    started: Instant,
    lap_started: Instant,
    timings: Timings,
}

impl Stopwatch {
    pub fn start() -> Self {
        let now = Instant::now();
        Self { started: now, lap_started: now, timings: Timings::new() }
    }

    /// Ends a phase, and starts the next.
    pub fn lap(&mut self, phase: &str) {
        let took = std::mem::replace(&mut self.lap_started, Instant::now()).elapsed();
        self.record(phase, micros(took));
    }

    /// Records a part of the last phase, which someone else has timed.
    pub fn record(&mut self, name: &str, micros: u64) {
        self.timings.push((name.into(), micros));
    }

    pub fn into_laps(self) -> Timings {
        self.timings
    }

    /// The phases, and their `total`.
    pub fn finish(mut self) -> Timings {
        self.record("total", micros(self.started.elapsed()));
        self.timings
    }
}

pub fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}
