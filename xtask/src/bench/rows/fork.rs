//! Forking a running clone that has changed 2 MiB.
//!
//! Firecracker has no fork. The nearest is a diff snapshot, merged into a copy of the base, and
//! restored. A user could keep such copies ready, so that is timed too.

use std::fs::File;

use anyhow::Result;
use tempfile::tempdir_in;

use crate::bench::contenders::{BASE, Capture, Contenders};
use crate::bench::race::time;
use crate::bench::row::Line;
use crate::bench::workload::Question;

pub fn fork(contenders: &Contenders, rounds: usize) -> Result<Vec<Line>> {
    let mut race = contenders.race()?;
    if let Some(ramet) = &contenders.ramet {
        race.enter("Ramet", |round| {
            let source = ramet.clone_of(BASE)?;
            source.console()?.ask(Question::work(round))?;
            time(|| {
                let child = source.fork()?;
                let mut console = child.console()?;
                console.ask(Question::PING)?;
                Ok((console, child))
            })
        });
    }
    if let Some(firecracker) = &contenders.peers.firecracker
        && firecracker.can_merge()
    {
        for (label, copy_ready) in [
            ("Firecracker: diff, copy, merge, restore", false),
            ("Firecracker: the same with the copy made beforehand", true),
        ] {
            race.enter(label, move |round| {
                let mut source = firecracker.clone_for(Capture::Diff, Question::work(round))?;
                let folder = tempdir_in(&contenders.scratch)?;
                if copy_ready {
                    firecracker.copy_base(folder.path())?;
                    rustix::fs::syncfs(File::open(folder.path())?)?;
                }
                time(|| {
                    source.snapshot(Capture::Diff, folder.path())?;
                    if !copy_ready {
                        firecracker.copy_base(folder.path())?;
                    }
                    firecracker.merge_and_restore(folder.path(), Question::PING)
                })
            });
        }
    }
    race.run(rounds)
}
