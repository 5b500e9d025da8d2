//! `cargo xtask bench-linux`: images, files and the network, which need Linux guests.
//!
//! Without hardware virtualization they run in the emulated host, where only ratios mean anything.

mod bench;
mod files;
mod inside;
mod network;
mod options;
mod python;
mod qemu;

use std::num::NonZeroUsize;

use anyhow::{Context, Result};

use self::bench::Bench;
pub use self::options::Options;
use super::contenders;
use super::report::Report;
use super::row::Row;

const ROWS: &[Row<Bench>] = &[
    Row {
        name: "import",
        title: "an image to ready to run",
        unit: "ms",
        rounds: 2,
        measure: files::import,
    },
    Row {
        name: "large",
        title: "one large file or stream",
        unit: "MiB/s",
        rounds: 2,
        measure: files::large,
    },
    Row {
        name: "small",
        title: "cp of 10,000 files of 1 KiB",
        unit: "ms",
        rounds: 2,
        measure: files::small,
    },
    Row {
        name: "tcp",
        title: "one TCP connection to the host",
        unit: "MiB/s",
        rounds: 3,
        measure: network::tcp,
    },
    Row {
        name: "net-start",
        title: "a clone's start",
        unit: "ms",
        rounds: 20,
        measure: network::start,
    },
    Row {
        name: "python",
        title: "run, to the answer of Python",
        unit: "ms",
        rounds: 10,
        measure: python::warmed,
    },
];

/// Gives the `rows` argument its possible values.
pub fn with_row_names(rows: clap::Arg) -> clap::Arg {
    rows.value_parser(clap::builder::PossibleValuesParser::new(ROWS.iter().map(|row| row.name)))
}

pub fn run(options: &Options) -> Result<()> {
    let bench = Bench {
        binary: std::path::absolute(contenders::ramet::binary(options.ramet.as_deref())?)?,
        scratch: tempfile::tempdir_in(options.scratch.clone().unwrap_or_else(std::env::temp_dir))?,
        cache: options.cache.as_ref().map(std::path::absolute).transpose()?,
        emulated: !ramet_manager::has_hardware_virtualization(),
        mib: options.mib,
        root: options.root.as_ref().map(std::path::absolute).transpose()?,
    };
    if options.inside {
        return inside::run(&bench, options);
    }
    if bench.emulated {
        println!("Guests run in the emulated host, and the other contenders outside it.\n");
    }
    bench.ramet("boot vm builtin --allow 127.0.0.1")?;
    let mut report = Report::new()?;
    for row in ROWS.iter().filter(|row| options.wants(row.name)) {
        let rounds = options.rounds.map_or(row.rounds, NonZeroUsize::get);
        let lines = (row.measure)(&bench, rounds).with_context(|| format!("row {}", row.name))?;
        println!("{}", report.add(row, lines));
    }
    Ok(())
}
