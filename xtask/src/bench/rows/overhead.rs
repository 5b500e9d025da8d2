//! What the VMM itself spends on a clone.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::bench::contenders::{BASE, Contenders, Mode, Ramet};
use crate::bench::process::own_memory_kib;
use crate::bench::row::Line;
use crate::bench::workload::Question;

pub fn phases(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        race.enter_many("Ramet", |_| {
            with_clone(ramet, |details| {
                let phases = details["timings_us"].as_object().context("no timings_us")?;
                let sample = |(phase, micros): (&String, &Value)| {
                    Ok((phase.clone(), micros.as_f64().context("a timing is no number")? / 1e3))
                };
                phases.iter().map(sample).collect()
            })
        });
    }
    race.run(rounds)
}

pub fn private_memory(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let sample = |name: &str, pid| {
        Ok(vec![(name.to_owned(), own_memory_kib(pid, &contenders.scratch)?.into())])
    };
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        race.enter_many("Ramet", move |_| {
            with_clone(ramet, |details| {
                sample("Ramet", details["pid"].as_u64().context("no pid")?.try_into()?)
            })
        });
    }
    for peer in contenders.peers.iter() {
        race.enter_many(peer.name(), move |_| {
            let guest = peer.clone_and_ask(Mode::Mmap, Question::PING)?;
            sample(peer.name(), guest.process.child.id())
        });
    }
    race.run(rounds)
}

/// Looks at what `ramet inspect` says of a clone that has answered, while it still runs.
fn with_clone<T>(ramet: &Ramet, look: impl FnOnce(Value) -> Result<T>) -> Result<T> {
    let vm = ramet.clone_of(BASE)?;
    vm.console()?.ask(Question::PING)?;
    look(vm.inspect()?)
}
