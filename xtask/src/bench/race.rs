//! Lets contenders take turns, so that a change in the host's load falls on all of them alike.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::row::Line;

/// Long enough for the kernel to finish tearing down the last turn's VM.
pub const SETTLE: Duration = Duration::from_millis(30);

type Turn<'a> = Box<dyn FnMut(usize) -> Result<Vec<(String, f64)>> + 'a>;

#[derive(Default)]
pub struct Race<'a> {
    turns: Vec<(String, Turn<'a>)>,
}

impl<'a> Race<'a> {
    /// Enters a contender whose turn, given the round's number, yields one time.
    pub fn enter(&mut self, label: &str, turn: impl FnMut(usize) -> Result<Duration> + 'a) {
        self.enter_loop(label, 1, turn);
    }

    /// Enters a contender whose turn is `count` steps with no rest between. Each gets its number.
    pub fn enter_loop(
        &mut self,
        label: &str,
        count: usize,
        mut step: impl FnMut(usize) -> Result<Duration> + 'a,
    ) {
        let own = label.to_owned();
        self.enter_many(label, move |round| {
            let steps = round * count..(round + 1) * count;
            steps.map(|number| Ok((own.clone(), millis(step(number)?)))).collect()
        });
    }

    /// Enters a contender whose turn yields any number of samples, each with its line's label.
    pub fn enter_many(
        &mut self,
        name: &str,
        turn: impl FnMut(usize) -> Result<Vec<(String, f64)>> + 'a,
    ) {
        self.turns.push((name.to_owned(), Box::new(turn)));
    }

    /// Runs round 0, whose samples are kept apart, and then `rounds` more.
    pub fn run(mut self, rounds: usize) -> Result<Vec<Line>> {
        let mut lines: Vec<Line> = Vec::new();
        for round in 0..=rounds {
            for (name, turn) in &mut self.turns {
                thread::sleep(SETTLE);
                let samples = turn(round).with_context(|| format!("{name}, round {round}"))?;
                for (label, sample) in samples {
                    let line = match lines.iter().position(|line| line.label == label) {
                        Some(index) => &mut lines[index],
                        None => lines.push_mut(Line { label, ..Line::default() }),
                    };
                    if round == 0 { &mut line.first } else { &mut line.samples }.push(sample);
                }
            }
            if !self.turns.is_empty() {
                self.turns.rotate_left(1);
            }
        }
        Ok(lines)
    }
}

/// Times an action. What it returns is dropped off the clock.
pub fn time<T>(action: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    let _kept = action()?;
    Ok(start.elapsed())
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
