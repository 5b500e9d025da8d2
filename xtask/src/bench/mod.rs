//! `cargo xtask bench`: Ramet, its peers and a floor, taking turns on the same guest.

mod chart;
mod contenders;
mod emulated;
mod guest;
pub mod linux;
mod payload;
pub mod process;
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
pub use contenders::ramet::binary as release_binary;
pub use race::millis;
use report::Report;
pub use report::percentile;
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
    /// Also draw the main rows in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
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
    #[arg(long, conflicts_with_all = ["json", "chart", "no_ramet"])]
    emulated: bool,
    /// Where snapshots are kept during the run [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// Where the emulated host has the Linux guests
    #[arg(long, hide = true)]
    linux: Option<PathBuf>,
}

impl Options {
    fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|name| name == row)
    }

    fn wants_linux(&self) -> bool {
        !self.no_ramet
            && ROWS.iter().any(|row| row.name.starts_with("linux") && self.wants(row.name))
    }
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
        if options.wants(row.name) {
            let rounds = options.rounds.map_or(row.rounds, NonZeroUsize::get);
            let lines =
                (row.measure)(&field, rounds).with_context(|| format!("row {}", row.name))?;
            println!("{}", report.add(row, lines));
        }
    }
    for (path, text) in [
        (&options.json, serde_json::to_string_pretty(&report)?),
        (&options.chart, chart::draw(&report)?),
    ] {
        if let Some(path) = path {
            fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}
