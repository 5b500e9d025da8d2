//! How much of the host's CPUs a VM gets: what a user asks for, and the policy that this becomes.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_CPU: u16 = 8191;
/// The kernel's own bound on a quota and its burst together, halved.
const MAX_QUOTA_US: u64 = (1 << 43) - 1;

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

/// Limits that were asked for. What is left out follows from the number of vCPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuLimits {
    /// The VM's share against other VMs, from 1 to 10000. The default is its number of vCPUs.
    pub weight: Option<u64>,
    /// From 1000 to 1000000. The default is 100000.
    pub period_us: Option<u64>,
    /// CPU time in each period, at least 1000. The default is a period for each vCPU.
    pub quota_us: Option<u64>,
    /// Unused quota that can be saved up, at most one quota. That is also the default.
    pub burst_us: Option<u64>,
    /// The host CPUs that it runs on, inside the fence.
    pub cpus: Option<CpuSet>,
}

/// The limits that apply to a VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields of `CpuLimits`, with the defaults filled in")]
pub struct CpuPolicy {
    pub weight: u64,
    pub period_us: u64,
    pub quota_us: u64,
    pub burst_us: u64,
    pub cpus: Option<CpuSet>,
}

impl CpuLimits {
    /// These limits, and for the rest those of `kept`.
    pub(crate) fn or(self, kept: Self) -> Self {
        Self {
            weight: self.weight.or(kept.weight),
            period_us: self.period_us.or(kept.period_us),
            quota_us: self.quota_us.or(kept.quota_us),
            burst_us: self.burst_us.or(kept.burst_us),
            cpus: self.cpus.or(kept.cpus),
        }
    }

    pub(crate) fn policy(&self, vcpus: u8) -> Result<CpuPolicy> {
        let vcpus = u64::from(vcpus);
        let weight = within("--cpu-weight", self.weight.unwrap_or(vcpus), 1..=10_000)?;
        let period_us =
            within("--cpu-period-us", self.period_us.unwrap_or(100_000), 1000..=1_000_000)?;
        let quota_us = self.quota_us.unwrap_or(vcpus * period_us);
        let quota_us = within("--cpu-quota-us", quota_us, 1000..=MAX_QUOTA_US)?;
        let burst_us = within("--cpu-burst-us", self.burst_us.unwrap_or(quota_us), 0..=quota_us)?;
        Ok(CpuPolicy { weight, period_us, quota_us, burst_us, cpus: self.cpus.clone() })
    }
}

pub(crate) fn within(what: &str, value: u64, allowed: RangeInclusive<u64>) -> Result<u64> {
    let (least, most) = (allowed.start(), allowed.end());
    let refusal =
        || Error::invalid(format_args!("{what} must be from {least} to {most}, not {value}"));
    allowed.contains(&value).then_some(value).ok_or_else(refusal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_the_vcpus_and_the_period() {
        let numbers = |p: CpuPolicy| [p.weight, p.period_us, p.quota_us, p.burst_us];
        assert_eq!(
            numbers(CpuLimits::default().policy(2).unwrap()),
            [2, 100_000, 200_000, 200_000]
        );
        let short = CpuLimits { period_us: Some(5000), ..Default::default() };
        assert_eq!(numbers(short.policy(3).unwrap()), [3, 5000, 15_000, 15_000]);
    }

    #[test]
    fn a_limit_out_of_range_is_refused_by_name() {
        let none = CpuLimits::default;
        for (limits, flag) in [
            (CpuLimits { weight: Some(0), ..none() }, "--cpu-weight"),
            (CpuLimits { weight: Some(10_001), ..none() }, "--cpu-weight"),
            (CpuLimits { period_us: Some(999), ..none() }, "--cpu-period-us"),
            (CpuLimits { period_us: Some(1_000_001), ..none() }, "--cpu-period-us"),
            (CpuLimits { quota_us: Some(999), ..none() }, "--cpu-quota-us"),
            (CpuLimits { quota_us: Some(2000), burst_us: Some(2001), ..none() }, "--cpu-burst-us"),
        ] {
            assert!(limits.policy(1).unwrap_err().to_string().starts_with(flag), "{limits:?}");
        }
    }

    #[test]
    fn cpu_lists_parse_as_people_write_them() {
        assert_eq!("3, 0-1,2 ,8\n".parse::<CpuSet>().unwrap().to_string(), "0-3,8");
        for bad in ["", "1-0", "a", "0-", "1,,2", "0-99999"] {
            assert!(bad.parse::<CpuSet>().is_err(), "{bad:?}");
        }
    }
}
