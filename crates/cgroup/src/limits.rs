//! How much of the host's CPUs a VM gets: what a user asks for, and the policy that this becomes.

use ramet_core::{Error, Result, Setting};
use serde::{Deserialize, Serialize};

use crate::cpu_set::CpuSet;

pub const DEFAULT_PERIOD_US: u64 = 100_000;
/// The kernel's own bound on a quota and its burst together, halved.
const MAX_QUOTA_US: u64 = (1 << 43) - 1;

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

/// The limits that apply to a VM: the fields of [`CpuLimits`], with the defaults filled in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuPolicy {
    pub weight: u64,
    pub period_us: u64,
    pub quota_us: u64,
    pub burst_us: u64,
    pub cpus: Option<CpuSet>,
}

impl CpuLimits {
    /// These limits, and for the rest those of `kept`.
    #[doc(hidden)]
    pub fn or(self, kept: Self) -> Self {
        Self {
            weight: self.weight.or(kept.weight),
            period_us: self.period_us.or(kept.period_us),
            quota_us: self.quota_us.or(kept.quota_us),
            burst_us: self.burst_us.or(kept.burst_us),
            cpus: self.cpus.or(kept.cpus),
        }
    }

    /// Fills in the defaults for a VM with this many vCPUs, and checks each limit's range.
    #[doc(hidden)]
    pub fn policy(&self, vcpus: u8) -> Result<CpuPolicy> {
        let vcpus = u64::from(vcpus);
        let weight = self.weight.unwrap_or(vcpus);
        let weight = Error::check_range(Setting::CpuWeight, weight, 1..=10_000)?;
        let period_us = self.period_us.unwrap_or(DEFAULT_PERIOD_US);
        let period_us = Error::check_range(Setting::CpuPeriod, period_us, 1000..=1_000_000)?;
        let quota_us = self.quota_us.unwrap_or(vcpus * period_us);
        let quota_us = Error::check_range(Setting::CpuQuota, quota_us, 1000..=MAX_QUOTA_US)?;
        let burst_us = self.burst_us.unwrap_or(quota_us);
        let burst_us = Error::check_range(Setting::CpuBurst, burst_us, 0..=quota_us)?;
        Ok(CpuPolicy { weight, period_us, quota_us, burst_us, cpus: self.cpus.clone() })
    }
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
        for (limits, setting) in [
            (CpuLimits { weight: Some(0), ..none() }, Setting::CpuWeight),
            (CpuLimits { weight: Some(10_001), ..none() }, Setting::CpuWeight),
            (CpuLimits { period_us: Some(999), ..none() }, Setting::CpuPeriod),
            (CpuLimits { period_us: Some(1_000_001), ..none() }, Setting::CpuPeriod),
            (CpuLimits { quota_us: Some(999), ..none() }, Setting::CpuQuota),
            (CpuLimits { quota_us: Some(2000), burst_us: Some(2001), ..none() }, Setting::CpuBurst),
        ] {
            assert_eq!(limits.policy(1).unwrap_err().setting(), Some(setting), "{limits:?}");
        }
    }
}
