//! TCP throughput beside QEMU's user networking, and what a network adds to a clone's start.

use std::io::{self, BufReader, Read};
use std::net::{Shutdown, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::bench::{Bench, MIB};
use super::qemu::Qemu;
use crate::bench::race::{Race, time};
use crate::bench::row::Line;

pub fn tcp(bench: &Bench, rounds: usize) -> Result<Vec<Line>> {
    let mut qemu = Qemu::boot(bench)?;
    let (ours, theirs) = if bench.emulated {
        ("Ramet, nested in the emulator", "QEMU, emulated but not nested")
    } else {
        ("Ramet", "QEMU")
    };
    let mut race = Race::default();
    race.enter_many(ours, |_| {
        both_ways(bench, ours, |line| bench.ramet(&format!("exec vm -- {line}")).map(drop))
    });
    race.enter_many(theirs, |_| both_ways(bench, theirs, |line| qemu.run(line)));
    race.run(rounds)
}

fn both_ways(
    bench: &Bench,
    name: &str,
    mut in_guest: impl FnMut(&str) -> Result<()>,
) -> Result<Vec<(String, f64)>> {
    let bytes = bench.mib * MIB;
    let upload = format!("if=/dev/zero count={}", bench.mib);
    let mut rates = Vec::new();
    for (way, dd, to_guest) in
        [("to the guest", "of=/dev/null", bytes), ("from the guest", &upload, 0)]
    {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let port = listener.local_addr()?.port();
        let server = std::thread::spawn(move || serve(&listener, to_guest, bytes - to_guest));
        in_guest(&format!("nc 10.0.2.2 {port} -e dd bs=1M {dd}"))?;
        rates.push(
            bench.rate(
                &format!("{name}: {way}"),
                server.join().expect("the server does not panic")?,
            ),
        );
    }
    Ok(rates)
}

/// Times one connection, from its start until the guest closes it.
fn serve(listener: &TcpListener, send: u64, receive: u64) -> Result<Duration> {
    let pour = |from: &mut dyn Read, to: &mut dyn io::Write| {
        io::copy(&mut BufReader::with_capacity(1 << 20, from), to)
    };
    let (stream, _) = listener.accept()?;
    let start = Instant::now();
    pour(&mut io::repeat(0).take(send), &mut &stream)?;
    stream.shutdown(Shutdown::Write)?;
    ensure!(pour(&mut &stream, &mut io::sink())? >= receive, "the guest's stream was cut short");
    Ok(start.elapsed())
}

pub fn start(bench: &Bench, rounds: usize) -> Result<Vec<Line>> {
    let mut race = Race::default();
    let snapshot = bench.ramet("snapshot save vm warm")?;
    for flag in ["", " --net"] {
        let run = format!("run{flag} builtin -- true");
        let clone = format!("clone{flag} {}", snapshot.trim());
        race.enter(&run.clone(), move |_| time(|| bench.ramet(&run)));
        race.enter(&clone.clone(), move |_| {
            let took = time(|| bench.ramet(&format!("{clone} --name timed")))?;
            bench.ramet("rm -f timed").map(|_| took)
        });
    }
    race.run(rounds)
}
