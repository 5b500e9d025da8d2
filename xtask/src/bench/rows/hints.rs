//! What a hint gains when it fits, and what it costs when it does not.

use anyhow::Result;
use ramet_probe::Work;

use crate::bench::contenders::{BASE, Contenders, Mode};
use crate::bench::race::{Race, time};
use crate::bench::row::Line;
use crate::bench::workload::Question;

pub fn hints(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &contenders.ramet else { return Ok(Vec::new()) };
    let ping = Question::PING;
    let usual = Question::work(0);
    let mut race = Race::default();
    for (label, lesson, question) in [
        ("work, with no hint yet", None, usual),
        ("work, hinted by work with 80% of its pages", Some(usual), Question::work(1)),
        (
            "work, hinted by unrelated work",
            Some(usual),
            Question::of(Work { seed: 7, ..Work::default() }),
        ),
        ("first answer, with no hint yet", None, ping),
        ("first answer, hinted by the same", Some(ping), ping),
        ("first answer, hinted by work", Some(usual), ping),
    ] {
        race.enter(label, move |_| {
            ramet.forget_hints(BASE)?;
            if let Some(lesson) = lesson {
                drop(ramet.run(BASE, Mode::Mmap, lesson)?);
                std::thread::sleep(crate::bench::race::SETTLE);
            }
            time(|| ramet.run(BASE, Mode::Mmap, question))
        });
    }
    race.run(rounds)
}
