//! The command line of `cargo xtask bench-linux`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// The rows to measure [default: all]
    pub rows: Vec<String>,
    /// Timed rounds of each row, after a first one that is reported apart [default: by row]
    #[arg(long)]
    pub rounds: Option<NonZeroUsize>,
    /// The ramet binary [default: build it for release]
    #[arg(long, value_name = "PATH")]
    pub ramet: Option<PathBuf>,
    /// How many MiB the large and tcp rows move
    #[arg(long, default_value_t = 1024)]
    pub mib: u64,
    /// The root file system tar for the import and python rows [default: Debian with Python, from mmdebstrap]
    #[arg(long, value_name = "FILE")]
    pub root: Option<PathBuf>,
    /// Run all contenders inside the emulated host, so that they are slowed alike
    #[arg(long)]
    pub inside: bool,
    /// Where the guest kernel is kept [default: download it afresh]
    #[arg(long, env = "RAMET_CACHE", value_name = "FOLDER")]
    pub cache: Option<PathBuf>,
    /// Where images and VMs are kept during the run [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    pub scratch: Option<PathBuf>,
}

impl Options {
    pub fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|name| name == row)
    }
}
