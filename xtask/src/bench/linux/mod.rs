//! `cargo xtask bench-linux`: images, files and the network, which need Linux guests.
//!
//! Without hardware virtualization they run in the emulated host, where only ratios mean anything.

mod files;
mod inside;
mod network;
mod python;
mod qemu;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::report::Report;
use super::rows::Row;
use super::{contenders, process};

const MIB: u64 = 1 << 20;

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

#[derive(clap::Args)]
pub struct Options {
    /// The rows to measure [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(ROWS.iter().map(|row| row.name)))]
    rows: Vec<String>,
    /// Timed rounds of each row, after a first one that is reported apart [default: by row]
    #[arg(long)]
    rounds: Option<NonZeroUsize>,
    /// The ramet binary [default: build it for release]
    #[arg(long, value_name = "PATH")]
    ramet: Option<PathBuf>,
    /// How many MiB the large and tcp rows move
    #[arg(long, default_value_t = 1024)]
    mib: u64,
    /// The root file system tar for the import and python rows [default: Debian with Python, from mmdebstrap]
    #[arg(long, value_name = "FILE")]
    root: Option<PathBuf>,
    /// Run all contenders inside the emulated host, so that they are slowed alike
    #[arg(long)]
    inside: bool,
    /// Where the guest kernel is kept [default: download it afresh]
    #[arg(long, env = "RAMET_CACHE", value_name = "FOLDER")]
    cache: Option<PathBuf>,
    /// Where images and VMs are kept during the run [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
}

impl Options {
    fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|name| name == row)
    }
}

struct Bench {
    binary: PathBuf,
    scratch: tempfile::TempDir,
    cache: Option<PathBuf>,
    emulated: bool,
    mib: u64,
    root: Option<PathBuf>,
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

impl Bench {
    fn host(&self) -> &'static str {
        if self.emulated { "emulated" } else { "native" }
    }

    fn cache(&self) -> PathBuf {
        self.cache.clone().unwrap_or_else(|| self.scratch.path().join("cache"))
    }

    /// `line` is split at spaces.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(line.split(' ')).current_dir(&self.scratch).env("RAMET_HOME", "home");
        command.env("RAMET_HOST", self.host()).env("RAMET_CACHE", self.cache());
        command.env("RAMET_OFFLINE", "true");
        command
    }

    fn ramet(&self, line: &str) -> Result<String> {
        process::output(&mut self.command(line))
    }

    /// Runs a script on this machine, in the scratch folder.
    fn shell(&self, script: &str) -> Result<String> {
        process::output(Command::new("sh").args(["-ec", script]).current_dir(&self.scratch))
    }

    fn rate(&self, label: &str, time: Duration) -> (String, f64) {
        (label.into(), self.mib as f64 / time.as_secs_f64())
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        _ = self.ramet(if self.emulated { "host stop" } else { "rm -f vm" });
    }
}
