//! A set of the host's CPUs.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use ramet_core::{Error, Result};
use serde::{Deserialize, Serialize};

const MAX_CPU: u16 = 8191;

/// Host CPUs, written like `0-3,8`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CpuSet(BTreeSet<u16>);

impl CpuSet {
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |text: &str| text.trim().parse().ok().filter(|cpu| *cpu <= MAX_CPU);
        let ranges = text.split(',').map(|part| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
        });
        let ranges: Option<Vec<_>> = ranges.collect();
        let bad = || Error::invalid(format_args!("{text:?} is not a list of CPUs, like 0-3,8"));
        Ok(Self(ranges.ok_or_else(bad)?.into_iter().flatten().collect()))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cpus: Vec<_> = self.0.iter().collect();
        let runs = cpus.chunk_by(|a, b| **a + 1 == **b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for CpuSet {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_parse_as_people_write_them() {
        assert_eq!("3, 0-1,2 ,8\n".parse::<CpuSet>().unwrap().to_string(), "0-3,8");
        for bad in ["", "1-0", "a", "0-", "1,,2", "0-99999"] {
            assert!(bad.parse::<CpuSet>().is_err(), "{bad:?}");
        }
    }
}
