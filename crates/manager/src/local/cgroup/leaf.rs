//! One VM's cgroup.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ramet_vmm::api::Fd;
use serde::{Deserialize, Serialize};

use super::parent::{lists, no_cpuset};
use super::{Parent, make, open, read, write};
use crate::error::{Context, found};
use crate::local::store::Spec;
use crate::{CpuPolicy, CpuSet, Error, Result};

/// For the VMM itself, and page cache that it is charged for.
const MEMORY_HEADROOM: u64 = 256 << 20;
/// For the main thread, threads that load memory, and KVM's workers.
const TASK_HEADROOM: u64 = 32;
const DEFAULT_PERIOD_US: u64 = 100_000;
/// A VMM leaves its cgroup only once the kernel has torn its VM down.
const EXIT_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_NAP: Duration = Duration::from_millis(128);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    pub(super) parent: Parent,
    pub(super) name: String,
}

/// How a new process gets into its cgroup before it does anything else.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Entrance {
    /// On v2, the folder to be cloned into.
    pub folder: Option<Fd>,
    /// On v1, the `tasks` files to write itself to. That takes no global lock.
    pub tasks: Vec<Fd>,
}

impl Leaf {
    pub fn cpu_folder(&self) -> PathBuf {
        self.folders().next().expect("there is always a cpu hierarchy")
    }

    /// Makes the cgroup with all its limits but the quota, so that loading a snapshot is not
    /// throttled to the guest's budget.
    pub fn provision(
        &self,
        policy: &CpuPolicy,
        spec: &Spec,
        fence: Option<&CpuSet>,
    ) -> Result<Entrance> {
        // `gc` may take away an empty parent between our steps.
        self.create(policy, spec, fence).or_else(|_| self.create(policy, spec, fence))
    }

    /// Sets the quota, and then the burst, which may not exceed it. Doing it again changes nothing.
    pub fn arm(&self, policy: &CpuPolicy) -> Result<()> {
        let (folder, CpuPolicy { quota_us, period_us, burst_us, .. }) = (self.cpu_folder(), policy);
        let (quota, burst) = match self.parent {
            Parent::V2 { .. } => (("cpu.max", format!("{quota_us} {period_us}")), "cpu.max.burst"),
            Parent::V1 { .. } => (("cpu.cfs_quota_us", quota_us.to_string()), "cpu.cfs_burst_us"),
        };
        write(&folder, quota.0, quota.1)?;
        crate::local::failpoint("quota-written");
        write(&folder, burst, burst_us)
    }

    pub fn throttled(&self) -> Option<Duration> {
        let stat = read(&self.cpu_folder(), "cpu.stat").ok()?;
        stat.lines().find_map(|line| match line.split_once(' ')? {
            ("throttled_usec", value) => value.parse().ok().map(Duration::from_micros),
            ("throttled_time", value) => value.parse().ok().map(Duration::from_nanos),
            _ => None,
        })
    }

    /// Waits for the VMM, which has been told to end, to leave.
    pub fn remove(&self) -> Result<()> {
        let (deadline, mut nap) = (Instant::now() + EXIT_PATIENCE, Duration::from_millis(1));
        for folder in self.folders() {
            loop {
                match found(std::fs::remove_dir(&folder)) {
                    Err(busy)
                        if busy.kind() == std::io::ErrorKind::ResourceBusy
                            && Instant::now() < deadline =>
                    {
                        // Each try takes a lock that the teardown of every other VM needs too.
                        std::thread::sleep(nap);
                        nap = LONGEST_NAP.min(2 * nap);
                    }
                    other => {
                        break other
                            .cannot(format_args!("remove cgroup {}", folder.display()))
                            .map(drop)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.parent.folders().map(|parent| parent.join(&self.name))
    }

    /// Checks a placement against the fence, and returns the controllers that there are.
    pub fn admit(&self, placement: Option<&CpuSet>, fence: Option<&CpuSet>) -> Result<String> {
        let (controllers, fence) = self.parent.prepare(fence)?;
        if let Some(cpus) = placement {
            let fence = fence.ok_or_else(|| no_cpuset("--cpuset-cpus"))?;
            if !cpus.is_within(&fence) {
                return Err(Error::invalid(format_args!(
                    "--cpuset-cpus {cpus} is outside the fence, {fence}"
                )));
            }
        }
        Ok(controllers)
    }

    fn create(&self, policy: &CpuPolicy, spec: &Spec, fence: Option<&CpuSet>) -> Result<Entrance> {
        let controllers = self.admit(policy.cpus.as_ref(), fence)?;
        let folder = self.cpu_folder();
        // One that is left over from the VM's last VMM is armed, and ours must not be yet.
        if !make(&folder)? {
            self.remove()?;
            make(&folder)?;
        }
        match &self.parent {
            Parent::V2 { .. } => set_up_v2(&folder, policy, spec, &controllers),
            Parent::V1 { cpuset, .. } => self.set_up_v1(&folder, cpuset.as_deref(), policy),
        }
    }

    fn set_up_v1(&self, cpu: &Path, fenced: Option<&Path>, policy: &CpuPolicy) -> Result<Entrance> {
        write(cpu, "cpu.shares", policy.weight * 1024 / 100)?;
        if policy.period_us != DEFAULT_PERIOD_US {
            write(cpu, "cpu.cfs_period_us", policy.period_us)?;
        }
        // A VM with no placement sits in the parent itself, and so follows the fence.
        let mut cpuset = fenced.map(PathBuf::from);
        if let (Some(fenced), Some(cpus)) = (fenced, &policy.cpus) {
            let placed = cpuset.insert(fenced.join(&self.name));
            make(placed)?;
            write(placed, "cpuset.mems", read(fenced, "cpuset.mems")?)?;
            write(placed, "cpuset.cpus", cpus)?;
        }
        let tasks = [cpu]
            .into_iter()
            .chain(cpuset.as_deref())
            .map(|folder| open(&folder.join("tasks")).map(Fd::new));
        Ok(Entrance {
            folder: None,
            tasks: tasks.collect::<std::io::Result<_>>().cannot("enter a cgroup")?,
        })
    }
}

fn set_up_v2(
    folder: &Path,
    policy: &CpuPolicy,
    spec: &Spec,
    controllers: &str,
) -> Result<Entrance> {
    write(folder, "cpu.weight", policy.weight)?;
    if policy.period_us != DEFAULT_PERIOD_US {
        write(folder, "cpu.max", format!("max {}", policy.period_us))?;
    }
    policy.cpus.iter().try_for_each(|cpus| write(folder, "cpuset.cpus", cpus))?;
    if lists(controllers, "memory") {
        // Page tables, and KVM's own, grow with RAM.
        let ram = spec.layout.bytes();
        write(folder, "memory.max", ram + ram / 8 + MEMORY_HEADROOM)?;
    }
    if lists(controllers, "pids") {
        write(folder, "pids.max", u64::from(spec.vcpus) + TASK_HEADROOM)?;
    }
    let folder = std::fs::File::open(folder).cannot("enter a cgroup")?;
    Ok(Entrance { folder: Some(Fd::new(folder)), tasks: Vec::new() })
}
