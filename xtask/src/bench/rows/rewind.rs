//! One episode after another: Ramet rewinds a clone in place, where a peer restores a new one.

use anyhow::Result;
use ramet_probe::Work;

use crate::bench::contenders::{BASE, Contenders, Mode};
use crate::bench::race::{millis, time};
use crate::bench::row::Line;
use crate::bench::workload::Question;

/// Episodes come in loops, so each contender's turn is this many in a row.
const EPISODES: usize = 5;

pub fn rewind(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        for (pages, varied) in [("same pages", false), ("a fifth of the pages new", true)] {
            let vm = ramet.clone_of(BASE)?;
            let mut console = vm.console_by_api()?;
            race.enter_loop(&format!("Ramet, Rust API, {pages}"), EPISODES, move |episode| {
                let question = Question::work(if varied { episode } else { 0 });
                time(|| {
                    vm.restore_by_api(BASE)?;
                    question.send(&mut console)?;
                    question.check(&console.receive()?)
                })
            });
        }
        let vm = ramet.clone_of(BASE)?;
        let mut console = vm.console()?;
        let question = Question::work(0);
        race.enter_loop("Ramet, command line, same pages", EPISODES, move |_| {
            time(|| vm.restore(BASE).and_then(|()| console.ask(question)))
        });
    }
    for peer in contenders.peers.iter() {
        race.enter_loop(&format!("{}, restore", peer.name()), EPISODES, move |_| {
            time(|| peer.clone_and_ask(Mode::Mmap, Question::work(0)))
        });
    }
    race.run(rounds)
}

/// Each episode writes other pages and edits a page table. The rewind alone is timed.
pub fn endurance(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &contenders.ramet else { return Ok(Vec::new()) };
    let vm = ramet.clone_of(BASE)?;
    let mut console = vm.console()?;
    let mut times = Vec::new();
    for seed in 0..rounds as u64 {
        console.probe.work(Work { seed, reads: 64, writes: 64, ..Work::default() })?;
        console.probe.map_window(seed % 1000)?;
        times.push(millis(time(|| vm.restore_by_api(BASE))?));
    }
    let tenth = rounds.div_ceil(10);
    let line = |label: &str, samples: &[f64]| Line {
        label: label.into(),
        first: vec![],
        samples: samples.into(),
    };
    Ok(vec![
        line("the first tenth", &times[..tenth]),
        line("the last tenth", &times[rounds - tenth..]),
    ])
}
