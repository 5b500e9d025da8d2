//! Many clones at once.

use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::contenders::{Contender, Contenders, Mode};
use crate::bench::race::millis;
use crate::bench::row::Line;
use crate::bench::workload::Question;

pub fn sixteen(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    for contender in contenders.supporting(Mode::Mmap) {
        race.enter(contender.name(), move |round| sixteen_at_once(contender, Mode::Mmap, round));
    }
    race.run(rounds)
}

pub fn sixteen_by_mode(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        for (label, mode) in [("Ramet, mmap", Mode::Mmap), ("Ramet, copy", Mode::Copy)] {
            race.enter(label, move |round| sixteen_at_once(ramet, mode, round));
        }
    }
    race.run(rounds)
}

fn sixteen_at_once(contender: &dyn Contender, mode: Mode, round: usize) -> Result<Duration> {
    let questions: Vec<_> = (0..16).map(|n| Question::work(round * 16 + n)).collect();
    Ok(all_at_once(contender, mode, &questions)?.into_iter().max().unwrap_or_default())
}

pub fn two_hundred_fifty_six(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    for contender in contenders.supporting(Mode::Mmap) {
        race.enter_many(contender.name(), move |_| {
            let times = all_at_once(contender, Mode::Mmap, &[Question::PING; 256])?;
            Ok(times.into_iter().map(|time| (contender.name().to_owned(), millis(time))).collect())
        });
    }
    race.run(rounds)
}

/// Each clone's time to its answer, from one common start. None ends before all have answered.
fn all_at_once(
    contender: &dyn Contender,
    mode: Mode,
    questions: &[Question],
) -> Result<Vec<Duration>> {
    // The last crowd may still be being torn down.
    thread::sleep(Duration::from_millis(4 * questions.len() as u64));
    let barrier = Barrier::new(questions.len());
    let start = OnceLock::new();
    let one = |question| {
        barrier.wait();
        let start = start.get_or_init(Instant::now);
        let guest = contender.clone_and_ask(mode, question);
        let time = start.elapsed();
        barrier.wait();
        guest.map(|_| time)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = questions.iter().map(|&q| scope.spawn(move || one(q))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).collect()
    })
}
