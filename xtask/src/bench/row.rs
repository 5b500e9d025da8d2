//! One row of a benchmark: what is measured, and the samples that come of it.

use anyhow::Result;
use serde::Serialize;

/// Takes the contenders and the number of rounds.
pub type Measure<F> = fn(&F, usize) -> Result<Vec<Line>>;

pub struct Row<F> {
    pub name: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    /// How many rounds it gets unless the user says.
    pub rounds: usize,
    pub measure: Measure<F>,
}

/// One contender's samples in one row.
#[derive(Default, Serialize)]
pub struct Line {
    pub label: String,
    /// From the first round, before anything was cached or learnt.
    pub first: Vec<f64>,
    pub samples: Vec<f64>,
}
