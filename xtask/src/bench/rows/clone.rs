//! One clone at a time, in each restore mode.

use anyhow::Result;

use crate::bench::contenders::{Contenders, Mode};
use crate::bench::race::time;
use crate::bench::row::Line;
use crate::bench::workload::Question;

pub fn ping(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    race(contenders, Mode::Mmap, |_| Question::PING, rounds)
}

pub fn work(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    race(contenders, Mode::Mmap, Question::work, rounds)
}

pub fn fresh(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    race(contenders, Mode::Mmap, |_| Question::FRESH, rounds)
}

pub fn copy(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    race(contenders, Mode::Copy, |_| Question::PING, rounds)
}

pub fn on_demand(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    race(contenders, Mode::OnDemand, Question::work, rounds)
}

fn race(
    contenders: &Contenders,
    mode: Mode,
    question: fn(usize) -> Question,
    rounds: usize,
) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    for contender in contenders.supporting(mode) {
        race.enter(contender.name(), move |round| {
            let question = question(round);
            time(|| contender.clone_and_ask(mode, question))
        });
    }
    race.run(rounds)
}
