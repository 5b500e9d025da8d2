//! Boots, snapshots and restores `probe` on this host's hypervisor, and prints what eager and lazy
//! registration each cost. KVM has only eager registration, so there both columns measure that.
//!
//! `cargo run --release -p ramet-vmm --example registration [MIB]`

mod rig;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ramet_hypervisor::Hypervisor;
use ramet_hypervisor::whp::lazy::{Options, Registration, Report};
use ramet_memory::Layout;
use ramet_probe::{Work, expected_digest};

use self::rig::BackEnd;

const SEED: u64 = 1;
const ROUNDS: usize = 11;

struct Sample {
    restore: Duration,
    first_answer: Duration,
    first_touch: Duration,
    second_touch: Duration,
    /// All zeros on KVM.
    report: Report,
}

fn main() -> Result<()> {
    let mib = std::env::args().nth(1).map_or(Ok(512), |mib| mib.parse::<u32>());
    let mib = u64::from(mib.context("the argument is the guest's memory in MiB")?);
    let hypervisor = rig::native()?;
    let (snapshot, work) = warm(&hypervisor, Layout::plain(mib << 20))?;

    let mut eager = Vec::new();
    let mut lazy = Vec::new();
    for _ in 0..ROUNDS {
        eager.push(measure(&hypervisor, &snapshot, work, Registration::Eager)?);
        lazy.push(measure(&hypervisor, &snapshot, work, Registration::Lazy)?);
    }

    println!("{}, {mib} MiB, medians of {ROUNDS} restores\n", hypervisor.platform()?.hypervisor);
    println!("{:<48}{:>10}{:>10}", "asked for", "eager", "lazy");
    let count = |label: &str, figure: fn(&Sample) -> u64| {
        println!("{label:<48}{:>10}{:>10}", median(&eager, figure), median(&lazy, figure));
    };
    let time = |label: &str, figure: fn(&Sample) -> Duration| {
        println!("{label:<48}{:>10.1?}{:>10.1?}", median(&eager, figure), median(&lazy, figure));
    };
    time("restore", |sample| sample.restore);
    let has_report = BackEnd::with_options(&hypervisor, Options::default()).is_some();
    if has_report {
        time("  of which registration before resume", |sample| sample.report.before_resume.time);
        count("  MiB registered before resume", |sample| sample.report.before_resume.bytes >> 20);
    }
    time("resume to first answer", |sample| sample.first_answer);
    time("first touch of 2,048 scattered pages", |sample| sample.first_touch);
    if has_report {
        time("  of which deferred registration", |sample| sample.report.deferred.time);
        count("  chunks registered", |sample| sample.report.deferred.count);
    }
    time("second touch of the same pages", |sample| sample.second_touch);
    if let Some(why) = lazy[0].report.fallback {
        println!("\nRegistration stayed eager: {why}.");
    }
    Ok(())
}

/// Fills half of a guest's memory. The guest ends here, since WHP runs one at a time.
fn warm(hypervisor: &impl Hypervisor, layout: Layout) -> Result<(rig::Snapshot, Work)> {
    let mut probe = rig::boot(hypervisor, layout, 1)?;
    let span = probe.info()?.pages / 2;
    probe.fill(0..span, SEED)?;
    Ok((probe.stream().snapshot()?, Work { span, ..Work::default() }))
}

fn measure<H: BackEnd>(
    hypervisor: &H,
    snapshot: &rig::Snapshot,
    work: Work,
    registration: Registration,
) -> Result<Sample> {
    let expected = expected_digest(work, SEED);
    let configured = hypervisor.with_options(Options { registration, ..Options::default() });
    let mut since = Instant::now();
    let mut lap = || std::mem::replace(&mut since, Instant::now()).elapsed();
    let mut probe = snapshot.restore(configured.as_ref().unwrap_or(hypervisor), 0)?;
    let restore = lap();
    probe.ping()?;
    let first_answer = lap();
    ensure!(probe.work(work)? == expected, "the clone's memory is not the snapshot's");
    let first_touch = lap();
    probe.work(work)?;
    let second_touch = lap();
    let report = H::registration(probe.stream().machine.vm()).unwrap_or_default();
    Ok(Sample { restore, first_answer, first_touch, second_touch, report })
}

fn median<T: Ord>(samples: &[Sample], figure: fn(&Sample) -> T) -> T {
    let mut figures: Vec<_> = samples.iter().map(figure).collect();
    figures.sort();
    figures.swap_remove(figures.len() / 2)
}
