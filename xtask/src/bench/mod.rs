//! `cargo xtask bench`: Ramet, its peers and a floor, taking turns on the same guest.

mod chart;
mod contenders;
mod emulated;
mod guest;
mod jobs;
pub mod linux;
mod options;
mod payload;
pub mod process;
mod race;
mod report;
mod row;
mod rows;
mod workload;

use std::fs;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};

use contenders::Contenders;
pub use contenders::ramet::binary as release_binary;
pub use options::Options;
pub use race::millis;
use report::Report;
pub use report::percentile;
use rows::ROWS;

/// Gives the `rows` argument its possible values.
pub fn with_row_names(rows: clap::Arg) -> clap::Arg {
    let names = ROWS.iter().map(|row| PossibleValue::new(row.name).help(row.title));
    rows.value_parser(PossibleValuesParser::new(names))
}

pub fn run(options: &Options) -> Result<()> {
    check_peers(options)?;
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
    let contenders = Contenders::prepare(options, scratch.path())?;

    let mut report = Report::new()?;
    for row in ROWS {
        if options.wants(row.name) {
            let rounds = options.rounds.map_or(row.rounds, NonZeroUsize::get);
            let lines =
                (row.measure)(&contenders, rounds).with_context(|| format!("row {}", row.name))?;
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

/// Says what will be left out, before minutes are spent on the rest.
fn check_peers(options: &Options) -> Result<()> {
    for (flag, path) in
        [("--firecracker", &options.firecracker), ("--cloud-hypervisor", &options.cloud_hypervisor)]
    {
        match path {
            Some(path) => ensure!(path.is_file(), "{flag}: there is no file {}", path.display()),
            None => eprintln!("Without {flag}, that peer is not measured."),
        }
    }
    if options.jobs.is_none() && (options.wants("jobs") || options.wants("jobs-warmed")) {
        eprintln!("Without --jobs, the rows of real programs are left out.");
    }
    let editor = options.firecracker.as_deref().map(contenders::snapshot_editor);
    if let Some(editor) = editor.filter(|editor| options.wants("fork") && !editor.exists()) {
        eprintln!("Without {}, Firecracker is left out of the fork row.", editor.display());
    }
    Ok(())
}
