//! A Python process that was warmed before its snapshot, beside one that starts in the clone.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::bench::Bench;
use crate::bench::process::output;
use crate::bench::race::{Race, time};
use crate::bench::row::Line;

const WORKER: &str = include_str!("../../../warm_worker.py");

pub fn warmed(bench: &Bench, rounds: usize) -> Result<Vec<Line>> {
    super::files::root_tar(bench)?;
    std::fs::write(bench.scratch.path().join("worker.py"), WORKER)?;
    for line in [
        "boot python ./root.tar",
        "cp worker.py python:/worker.py",
        "exec python -- mkfifo /question /answer",
        "exec -d python -- python3 /worker.py",
    ] {
        bench.ramet(line)?;
    }
    let warm = |seed| format!("echo {} > /question; read rows < /answer; echo $rows", seed + 1);
    let cold = |seed| format!("exec python3 /worker.py {}", seed + 1);
    ask(bench, "exec python", warm(0))?;
    // Each job has a snapshot, and so a hint, of its own.
    for line in ["snapshot save python warm", "snapshot save python cold", "rm -f python"] {
        bench.ramet(line)?;
    }
    let mut race = Race::default();
    race.enter("the warmed process answers", |round| ask(bench, "run warm", warm(round)));
    race.enter("a new process does the same", |round| ask(bench, "run cold", cold(round)));
    race.run(rounds)
}

fn ask(bench: &Bench, line: &str, script: String) -> Result<Duration> {
    time(|| {
        let answer = output(bench.command(line).args(["--timeout=2m", "--", "sh", "-c", &script]))?;
        ensure!(answer == "1000\n", "Python answered {answer:?}");
        Ok(())
    })
}
