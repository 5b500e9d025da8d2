//! Linux clones. Ramet's also get an identity, and run their process through the agent.

use anyhow::{Context, Result};

use crate::bench::contenders::{Contenders, LINUX, Mode};
use crate::bench::process::private_memory_kib;
use crate::bench::race::{Race, time};
use crate::bench::row::Line;
use crate::bench::workload::Question;

pub fn process(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = Race::default();
    let Some(peers) = &contenders.linux else { return Ok(Vec::new()) };
    if let Some(ramet) = &contenders.ramet {
        ramet.forget_hints(LINUX)?;
        race.enter("Ramet", |_| time(|| ramet.output(&["run", LINUX, "--", "true"])));
        // The peers' clocks stop at a line of output, and leave out the end of their VM.
        race.enter("Ramet, to the output of `echo ok`", |_| {
            time(|| {
                let mut guest = ramet.attach(&["run", LINUX, "--", "echo", "ok"])?;
                guest.expect(Question::PING).map(|()| guest)
            })
        });
    }
    for peer in peers.iter() {
        race.enter(peer.name(), |_| time(|| peer.clone_and_ask(Mode::Mmap, Question::PING)));
    }
    race.run(rounds)
}

pub fn private_memory(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let sample = |name: &str, pid| Ok(vec![(name.to_owned(), private_memory_kib(pid)?)]);
    let mut race = Race::default();
    let Some(peers) = &contenders.linux else { return Ok(Vec::new()) };
    if let Some(ramet) = &contenders.ramet {
        race.enter_many("Ramet", move |_| {
            let vm = ramet.clone_of(LINUX)?;
            ramet.output(&["exec", &vm.name, "--", "true"])?;
            sample("Ramet", vm.inspect()?["pid"].as_u64().context("no pid")?.try_into()?)
        });
    }
    for peer in peers.iter() {
        race.enter_many(peer.name(), move |_| {
            let guest = peer.clone_and_ask(Mode::Mmap, Question::PING)?;
            sample(peer.name(), guest.process.child.id())
        });
    }
    race.run(rounds)
}
