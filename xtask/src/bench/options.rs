//! The command line of `cargo xtask bench`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// The rows to measure [default: all]
    pub rows: Vec<String>,
    /// Timed rounds of each row, after a first one that is reported apart [default: by row]
    #[arg(long)]
    pub rounds: Option<NonZeroUsize>,
    /// Also write every figure and sample to this file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Also draw the main rows in this SVG file
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
    /// The ramet binary [default: build it for release]
    #[arg(long, value_name = "PATH")]
    pub ramet: Option<PathBuf>,
    /// Measure only the peers and the floor
    #[arg(long, conflicts_with = "ramet")]
    pub no_ramet: bool,
    /// A Firecracker binary. The fork row needs its snapshot-editor beside it
    #[arg(long, value_name = "PATH")]
    pub firecracker: Option<PathBuf>,
    /// A Cloud Hypervisor binary that has memory_restore_mode=copyonwrite
    #[arg(long, value_name = "PATH")]
    pub cloud_hypervisor: Option<PathBuf>,
    /// Run inside the emulated host, which has two-level paging. Only ratios mean anything there
    #[arg(long, conflicts_with_all = ["json", "chart", "no_ramet"])]
    pub emulated: bool,
    /// Where snapshots are kept during the run [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    pub scratch: Option<PathBuf>,
    /// Where to keep the Debian that the rows of real programs need. Making it takes root and
    /// mmdebstrap, and is done once
    #[arg(long, value_name = "FOLDER", conflicts_with = "no_ramet")]
    pub jobs: Option<PathBuf>,
    /// Where the emulated host has the Linux guests
    #[arg(long, hide = true)]
    pub linux: Option<PathBuf>,
}

impl Options {
    pub fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|name| name == row)
    }

    pub fn wants_linux(&self) -> bool {
        let names_linux = self.rows.iter().any(|name| name.starts_with("linux"));
        !self.no_ramet && (self.rows.is_empty() || names_linux)
    }
}
