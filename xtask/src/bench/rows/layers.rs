//! Whether a long chain of layers, or a badly scattered one, slows a clone's start.

use anyhow::Result;
use ramet_probe::Work;

use crate::bench::contenders::{BASE, Contenders, Mode, Ramet};
use crate::bench::race::time;
use crate::bench::row::Line;
use crate::bench::workload::Question;

pub fn ping(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let Some(ramet) = &contenders.ramet else { return Ok(Vec::new()) };
    let mut last = BASE.to_owned();
    for generation in 2..=100 {
        let child = format!("generation-{generation}");
        derive(ramet, &last, &child, Work { seed: generation, ..Work::default() })?;
        if last != BASE {
            ramet.remove_snapshot(&last)?;
        }
        last = child;
    }
    derive(ramet, BASE, "scattered", Work { reads: 20_000, writes: 20_000, ..Work::default() })?;

    let mut race = contenders.race()?;
    for (label, snapshot) in [
        ("first generation", BASE),
        ("100th generation, 512 pages changed in each", &last),
        ("child with 20,000 scattered pages", "scattered"),
    ] {
        race.enter(label, move |_| time(|| ramet.run(snapshot, Mode::Mmap, Question::PING)));
    }
    race.run(rounds)
}

fn derive(ramet: &Ramet, parent: &str, child: &str, work: Work) -> Result<()> {
    let vm = ramet.clone_of(parent)?;
    vm.console()?.probe.work(work)?;
    vm.save(child)
}
