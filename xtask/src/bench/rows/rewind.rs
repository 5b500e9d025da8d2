//! One episode after another: Ramet rewinds a clone in place, where a peer restores a new one.

use anyhow::Result;

use crate::bench::contenders::{BASE, Field, Mode};
use crate::bench::race::{Race, time};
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
