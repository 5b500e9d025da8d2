//! One episode after another: Ramet rewinds a clone in place, where a peer restores a new one.

use anyhow::Result;
use ramet_probe::Work;

use crate::bench::contenders::{BASE, Field, Mode};
use crate::bench::race::{Race, millis, time};
use crate::bench::report::Line;
use crate::bench::workload::Question;

pub fn rewind(field: &Field, rounds: usize) -> Result<Vec<Line>> {
    let mut race = Race::default();
    if let Some(ramet) = &field.ramet {
        for (label, by_api) in
            [("Ramet, rewind by the Rust API", true), ("Ramet, rewind by the command line", false)]
        {
            let vm = ramet.clone_of(BASE)?;
            let mut console = vm.console()?;
            // So that even the first rewind has something to undo.
            console.ask(Question::work(rounds + 1))?;
            race.enter(label, move |round| {
                let question = Question::work(round);
                time(|| {
                    if by_api { vm.restore_by_api(BASE) } else { vm.restore(BASE) }?;
                    console.ask(question)
                })
            });
        }
    }
    for peer in field.peers() {
        race.enter(&format!("{}, restore", peer.name()), move |round| {
            let question = Question::work(round);
            time(|| peer.clone_and_ask(Mode::Mmap, question))
        });
    }
    race.run(rounds)
}

/// Each episode writes other pages and edits a page table. The rewind alone is timed.
pub fn endurance(field: &Field, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &field.ramet else { return Ok(Vec::new()) };
    let vm = ramet.clone_of(BASE)?;
    let (mut console, mut times) = (vm.console()?, Vec::new());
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
