//! What is measured. Times run from spawning a command to the guest's answer, unless a title says
//! otherwise.

mod clone;
mod crowd;
mod fork;
mod hints;
mod jobs;
mod layers;
mod linux;
mod overhead;
mod pause;
mod rewind;
mod saturated;
mod wide;

use super::contenders::Contenders;
use super::row::{Measure, Row};

const fn timed(
    name: &'static str,
    title: &'static str,
    rounds: usize,
    measure: Measure<Contenders>,
) -> Row<Contenders> {
    Row { name, title, unit: "ms", rounds, measure }
}

pub const ROWS: &[Row<Contenders>] = &[
    timed("ping", "clone to first answer", 100, clone::ping),
    timed("phases", "Ramet's start of a clone, by phase", 30, overhead::phases),
    Row {
        unit: "KiB",
        ..timed("memory", "the VMM's own private memory", 5, overhead::private_memory)
    },
    timed("work", "clone to work done: 2,048 pages read, 512 written", 100, clone::work),
    timed("fresh", "clone, and fill 32 MiB of fresh memory", 30, clone::fresh),
    timed("hints", "clones with a hint that fits, one that does not, and none", 30, hints::hints),
    timed("16", "16 clones at once to work done, wall", 10, crowd::sixteen),
    timed("16-modes", "16 clones at once to work done, by restore mode", 5, crowd::sixteen_by_mode),
    timed("256", "256 clones at once, each to first answer", 3, crowd::two_hundred_fifty_six),
    timed("copy", "copy restore to first answer", 30, clone::copy),
    timed("ondemand", "ondemand restore to work done", 30, clone::on_demand),
    timed("pause-first", "pause for a booted guest's first snapshot", 5, pause::first),
    timed("pause-changed", "pause to snapshot a clone with 2 MiB changed", 5, pause::changed),
    timed("pause-forks", "pause for successive forks of a booted guest", 2, pause::forks),
    timed("layers", "clone of a layered snapshot to first answer", 100, layers::ping),
    timed("fork", "fork of a running clone to the child's answer", 10, fork::fork),
    timed("rewind", "back to the snapshot, to work done", 20, rewind::rewind),
    timed("endurance", "one rewind, early and late in a long series", 10_000, rewind::endurance),
    timed(
        "saturated",
        "clone to first answer, and ls, while 20 guests burn CPU",
        10,
        saturated::saturated,
    ),
    timed("linux", "Linux clone to a finished process", 30, linux::process),
    Row {
        unit: "KiB",
        ..timed(
            "linux-memory",
            "private memory of a Linux clone after one process",
            5,
            linux::private_memory,
        )
    },
    timed("jobs", "real programs, from an image", 3, jobs::from_image),
    timed("jobs-warmed", "real programs, from snapshots that have run them", 3, jobs::warmed),
    timed("interfaces", "to first answer, by interface", 30, wide::interfaces),
    timed("shapes", "clone to first answer, by RAM and vCPUs", 30, wide::shapes),
    timed("patterns", "clone to work done, for other work", 10, wide::patterns),
    timed("cold", "clone to work done, from a cold page cache", 5, wide::cold),
    timed("commands", "other commands, by how much of RAM is in use", 2, wide::commands),
    timed("store", "commands, by how much the store holds", 5, wide::store),
];
