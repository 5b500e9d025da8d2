//! One clone at a time, in each restore mode.

use anyhow::Result;

use crate::bench::contenders::{Field, Mode};
use crate::bench::race::time;
use crate::bench::report::Line;
use crate::bench::workload::Question;

pub fn ping(field: &Field, rounds: usize) -> Result<Vec<Line>> {
    race(field, Mode::Mmap, |_| Question::PING, rounds)
}

pub fn work(field: &Field, rounds: usize) -> Result<Vec<Line>> {
    race(field, Mode::Mmap, Question::work, rounds)
}

pub fn copy(field: &Field, rounds: usize) -> Result<Vec<Line>> {
    race(field, Mode::Copy, |_| Question::PING, rounds)
}

pub fn on_demand(field: &Field, rounds: usize) -> Result<Vec<Line>> {
    race(field, Mode::OnDemand, Question::work, rounds)
}

fn race(
    field: &Field,
    mode: Mode,
    question: fn(usize) -> Question,
    rounds: usize,
) -> Result<Vec<Line>> {
    let mut race = field.race()?;
    for contender in field.supporting(mode) {
        race.enter(contender.name(), move |round| {
            let question = question(round);
            time(|| contender.clone_and_ask(mode, question))
        });
    }
    race.run(rounds)
}
