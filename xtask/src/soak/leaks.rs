//! Counts what a run could leave behind.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::home::Home;
use crate::bench::process;

/// Prints the cgroups under `$1`, the home's entries, and every process that holds one of its files.
const INVENTORY: &str = r#"
    find "$1" -mindepth 1 -type d 2>/dev/null
    cd "$RAMET_HOME"; find vms tmp snapshots -mindepth 1 -maxdepth 1
    for process in /proc/[0-9]*; do
        ls -l $process/fd 2>/dev/null | grep -qE " $RAMET_HOME/(vms|tmp|snapshots)/" && echo $process
    done; true"#;

/// What there is of a home, and of our own descriptors.
#[derive(Debug, PartialEq)]
pub struct Inventory {
    listing: String,
    descriptors: usize,
}

impl Inventory {
    /// `cgroups` is the folder that holds the cgroups of its VMs.
    pub fn take(home: &Home, cgroups: &Path) -> Result<Self> {
        let listing = process::output(home.shell().args([INVENTORY, "inventory"]).arg(cgroups))?;
        Ok(Self { listing, descriptors: Path::new("/proc/self/fd").read_dir()?.count() })
    }

    /// The last VMs get a moment to be torn down.
    pub fn expect_again(&self, home: &Home, cgroups: &Path) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(10);
        loop {
            let now = Self::take(home, cgroups)?;
            if now == *self {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "something leaked: {self:#?} has become {now:#?}");
        }
    }
}
