//! `cargo xtask bench`: Ramet, its peers and a floor, taking turns on the same guest.

mod contenders;
mod emulated;
mod guest;
pub mod linux;
mod process;
mod race;
mod report;
mod rows;
mod workload;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser};

use contenders::Field;
use report::Report;
use rows::ROWS;

#[derive(clap::Args)]
pub struct Options {
    /// The rows to measure [default: all]
    #[arg(value_parser = row_names())]
    rows: Vec<String>,
    /// Timed rounds of each row, after a first one that is reported apart [default: by row]
    #[arg(long)]
    rounds: Option<NonZeroUsize>,
    /// Also write every figure and sample to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// The ramet binary [default: build it for release]
    #[arg(long, value_name = "PATH")]
    ramet: Option<PathBuf>,
    /// Measure only the peers and the floor
    #[arg(long, conflicts_with = "ramet")]
    no_ramet: bool,
    /// A Firecracker binary. The fork row needs its snapshot-editor beside it
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// A Cloud Hypervisor binary that has memory_restore_mode=copyonwrite
    #[arg(long, value_name = "PATH")]
    cloud_hypervisor: Option<PathBuf>,
    /// Run inside the emulated host, which has two-level paging. Only ratios mean anything there
    #[arg(long, conflicts_with_all = ["json", "no_ramet"])]
    emulated: bool,
    /// Where snapshots are kept during the run [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
}

fn row_names() -> PossibleValuesParser {
    PossibleValuesParser::new(ROWS.iter().map(|row| PossibleValue::new(row.name).help(row.title)))
}

pub fn run(options: &Options) -> Result<()> {
    process::raise_descriptor_limit()?;
    let parent = options.scratch.clone().unwrap_or_else(std::env::temp_dir);
    let scratch = tempfile::tempdir_in(std::path::absolute(parent)?)?;
    if options.emulated {
        return emulated::run(
            options,
            contenders::ramet::binary(options.ramet.as_deref())?,
            scratch.path(),
        );
    }
    let field = Field::prepare(options, scratch.path())?;

    let mut report = Report::new()?;
    for row in ROWS {
        if options.rows.is_empty() || options.rows.iter().any(|name| name == row.name) {
            let rounds = options.rounds.map_or(row.rounds, NonZeroUsize::get);
            let lines =
                (row.measure)(&field, rounds).with_context(|| format!("row {}", row.name))?;
            println!("{}", report.add(row, lines));
        }
    }
    if let Some(path) = &options.json {
        fs::write(path, serde_json::to_vec_pretty(&report)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
