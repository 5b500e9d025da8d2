//! Importing an image, and moving files and streams.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::Result;

use super::bench::{Bench, MIB};
use crate::bench::process::output;
use crate::bench::race::{Race, millis, time};
use crate::bench::row::Line;

/// Debian with Python, unless the user gave another root file system.
pub fn root_tar(bench: &Bench) -> Result<PathBuf> {
    let path = bench.scratch.path().join("root.tar");
    match &bench.root {
        _ if path.exists() => {}
        Some(root) => std::os::unix::fs::symlink(root, &path)?,
        None => {
            _ = bench
                .shell("mmdebstrap --quiet --variant=minbase --include=python3 bookworm root.tar")?
        }
    }
    Ok(path)
}

pub fn import(bench: &Bench, rounds: usize) -> Result<Vec<Line>> {
    root_tar(bench)?;
    bench.shell("umoci init --layout image; umoci new --image image:t; umoci raw add-layer --image image:t root.tar")?;
    let mut race = Race::default();
    race.enter("ramet image pull, with the template's boot", |_| {
        let took = time(|| bench.ramet("image pull ./image"))?;
        bench.ramet("image rm ./image").map(|_| took)
    });
    race.enter("umoci unpack, outside any VM", |_| {
        let took = time(|| bench.shell("umoci unpack --rootless --image image:t bundle"))?;
        bench.shell("chmod -R u+rwX bundle; rm -r bundle").map(|_| took)
    });
    race.run(rounds)
}

pub fn large(bench: &Bench, rounds: usize) -> Result<Vec<Line>> {
    bench.shell(&format!("head -c {} /dev/urandom > large", bench.mib * MIB))?;
    let mut race = Race::default();
    race.enter_many("Ramet", |_| {
        let input = File::open(bench.scratch.path().join("large"))?;
        let zeros = format!("exec vm -- dd if=/dev/zero bs=1M count={}", bench.mib);
        let rates = vec![
            bench.rate("cp in", time(|| bench.ramet("cp large vm:/large"))?),
            bench.rate("cp out", time(|| bench.ramet("cp vm:/large back"))?),
            bench.rate(
                "exec stdin",
                time(|| output(bench.command("exec -i vm -- dd of=/dev/null bs=1M").stdin(input)))?,
            ),
            bench
                .rate("exec stdout", time(|| output(bench.command(&zeros).stdout(Stdio::null())))?),
        ];
        bench.shell("cmp large back; rm back")?;
        bench.ramet("exec vm -- rm /large").map(|_| rates)
    });
    race.run(rounds)
}

pub fn small(bench: &Bench, rounds: usize) -> Result<Vec<Line>> {
    let folder = bench.scratch.path().join("small");
    std::fs::create_dir(&folder)?;
    for index in 0..10_000 {
        std::fs::write(folder.join(index.to_string()), format!("{index:1024}"))?;
    }
    let mut race = Race::default();
    race.enter_many("Ramet", |_| {
        let times = vec![
            ("cp in".into(), millis(time(|| bench.ramet("cp small vm:/small"))?)),
            ("cp out".into(), millis(time(|| bench.ramet("cp vm:/small back"))?)),
        ];
        bench.shell("diff -r small back; rm -r back")?;
        bench.ramet("exec vm -- rm -r /small").map(|_| times)
    });
    race.run(rounds)
}
