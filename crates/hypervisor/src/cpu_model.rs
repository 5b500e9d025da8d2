//! The choice of how much of the host's CPU a guest is shown.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Which CPU features a guest boots with. Its snapshots run only on hosts that have all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CpuModel {
    /// All that programs can use of this host's CPU.
    #[default]
    Host,
    /// No more than Intel's Cascade Lake or AMD's Milan has, so that later CPUs of the same vendor
    /// can share snapshots.
    Baseline,
}

impl FromStr for CpuModel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "host" => Ok(Self::Host),
            "baseline" => Ok(Self::Baseline),
            _ => Err(format!("{text:?} is not host or baseline")),
        }
    }
}

impl fmt::Display for CpuModel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
            Self::Baseline => "baseline",
        })
    }
}
