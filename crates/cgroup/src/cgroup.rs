//! One VM's cgroup.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ramet_core::{Id, failpoint, found};
use serde::{Deserialize, Serialize};

use crate::cpu_set::CpuSet;
use crate::error::{Error, Result};
use crate::files::{cannot, lists, make_folder, open_to_write, read, write};
use crate::hierarchy::{Hierarchy, Offer};
use crate::limits::{CpuPolicy, DEFAULT_PERIOD_US};

/// For the VMM itself, and page cache that it is charged for.
const MEMORY_HEADROOM: u64 = 256 << 20;
/// For the main thread, threads that load memory, and KVM's workers.
const TASK_HEADROOM: u64 = 32;
/// A VMM leaves its cgroup only once the kernel has torn its VM down.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(128);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroup {
    pub hierarchy: Hierarchy,
    /// That of its VM.
    pub id: Id,
}

/// What a VM's limits on memory and threads follow from.
#[derive(Clone, Copy, Debug)]
pub struct VmSize {
    pub vcpus: u8,
    pub memory_bytes: u64,
}

impl VmSize {
    /// Page tables, and KVM's own, grow with RAM.
    fn memory_limit(self) -> u64 {
        self.memory_bytes + self.memory_bytes / 8 + MEMORY_HEADROOM
    }
}

/// How a new process gets into its cgroup before it does anything else.
#[derive(Debug, Default)]
pub struct Entry {
    /// On v2, the folder to be cloned into.
    pub folder: Option<File>,
    /// On v1, the `tasks` files to write itself to. That takes no global lock.
    pub tasks: Vec<File>,
}

impl Cgroup {
    pub fn cpu_folder(&self) -> PathBuf {
        self.hierarchy.cpu_folder().join(self.id.to_string())
    }

    /// Checks that the VM can be placed on these CPUs, inside this fence.
    pub fn check_placement(&self, cpus: Option<&CpuSet>, fence: Option<&CpuSet>) -> Result<()> {
        check_placement(&self.hierarchy.prepare(fence)?, cpus)
    }

    /// Makes the cgroup with all its limits but the quota, so that loading a snapshot is not
    /// throttled to the guest's budget.
    pub fn provision(
        &self,
        policy: &CpuPolicy,
        size: VmSize,
        fence: Option<&CpuSet>,
    ) -> Result<Entry> {
        let offer = self.hierarchy.prepare(fence)?;
        check_placement(&offer, policy.cpus.as_ref())?;
        let folder = self.cpu_folder();
        // One that is left over from the VM's last VMM has a quota, and ours must have none yet.
        if !make_folder(&folder)? {
            self.remove()?;
            make_folder(&folder)?;
        }
        match &self.hierarchy {
            Hierarchy::V2 { .. } => set_up_v2(&folder, policy, size, &offer.controllers),
            Hierarchy::V1 { cpuset, .. } => self.set_up_v1(&folder, cpuset.as_deref(), policy),
        }
    }

    /// Sets the quota, and then the burst, which may not exceed it. Doing it again changes nothing.
    pub fn arm(&self, policy: &CpuPolicy) -> Result<()> {
        let CpuPolicy { quota_us, period_us, burst_us, .. } = policy;
        let folder = self.cpu_folder();
        let burst_file = match self.hierarchy {
            Hierarchy::V2 { .. } => {
                write(&folder, "cpu.max", format_args!("{quota_us} {period_us}"))?;
                "cpu.max.burst"
            }
            Hierarchy::V1 { .. } => {
                write(&folder, "cpu.cfs_quota_us", quota_us)?;
                "cpu.cfs_burst_us"
            }
        };
        failpoint("quota-written");
        write(&folder, burst_file, burst_us)
    }

    /// Sets the limit on memory, where there is one, to `extra_bytes` above its usual value.
    pub fn set_extra_memory(&self, size: VmSize, extra_bytes: u64) -> Result<()> {
        let folder = self.cpu_folder();
        if matches!(self.hierarchy, Hierarchy::V1 { .. }) || !folder.join("memory.max").exists() {
            return Ok(());
        }
        write(&folder, "memory.max", size.memory_limit() + extra_bytes)
    }

    pub fn has_processes(&self) -> bool {
        read(&self.cpu_folder(), "cgroup.procs").is_ok_and(|list| !list.is_empty())
    }

    /// How long the VM has been held back by its quota.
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
        self.remove_within(EXIT_TIMEOUT)
    }

    pub fn remove_within(&self, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        let mut interval = Duration::from_millis(1);
        for parent in self.hierarchy.folders() {
            let folder = parent.join(self.id.to_string());
            while let Err(error) = found(std::fs::remove_dir(&folder)) {
                if error.kind() != io::ErrorKind::ResourceBusy || Instant::now() >= deadline {
                    return Err(cannot("remove cgroup", &folder)(error));
                }
                // Each try takes a lock that the teardown of every other VM needs too.
                std::thread::sleep(interval);
                interval = MAX_RETRY_INTERVAL.min(2 * interval);
            }
        }
        Ok(())
    }

    fn set_up_v1(&self, cpu: &Path, fenced: Option<&Path>, policy: &CpuPolicy) -> Result<Entry> {
        write(cpu, "cpu.shares", policy.weight * 1024 / 100)?;
        if policy.period_us != DEFAULT_PERIOD_US {
            write(cpu, "cpu.cfs_period_us", policy.period_us)?;
        }
        let mut folders = vec![cpu.to_owned()];
        match (fenced, &policy.cpus) {
            (Some(fenced), Some(cpus)) => {
                let placed = fenced.join(self.id.to_string());
                make_folder(&placed)?;
                write(&placed, "cpuset.mems", read(fenced, "cpuset.mems")?)?;
                write(&placed, "cpuset.cpus", cpus)?;
                folders.push(placed);
            }
            // A VM with no placement sits in the hierarchy itself, and so follows the fence.
            (Some(fenced), None) => folders.push(fenced.into()),
            (None, _) => {}
        }
        let open = |folder: &PathBuf| {
            open_to_write(&folder.join("tasks")).map_err(cannot("enter cgroup", folder))
        };
        Ok(Entry { folder: None, tasks: folders.iter().map(open).collect::<Result<_>>()? })
    }
}

fn check_placement(offer: &Offer, cpus: Option<&CpuSet>) -> Result<()> {
    let Some(cpus) = cpus else { return Ok(()) };
    let fence = offer.cpus.as_ref().ok_or(Error::PlacementNeedsCpuset)?;
    if !cpus.is_within(fence) {
        return Err(Error::OutsideFence { cpus: cpus.clone(), fence: fence.clone() });
    }
    Ok(())
}

fn set_up_v2(folder: &Path, policy: &CpuPolicy, size: VmSize, controllers: &str) -> Result<Entry> {
    write(folder, "cpu.weight", policy.weight)?;
    if policy.period_us != DEFAULT_PERIOD_US {
        write(folder, "cpu.max", format_args!("max {}", policy.period_us))?;
    }
    if let Some(cpus) = &policy.cpus {
        write(folder, "cpuset.cpus", cpus)?;
    }
    if lists(controllers, "memory") {
        write(folder, "memory.max", size.memory_limit())?;
    }
    if lists(controllers, "pids") {
        write(folder, "pids.max", u64::from(size.vcpus) + TASK_HEADROOM)?;
    }
    let folder = File::open(folder).map_err(cannot("enter cgroup", folder))?;
    Ok(Entry { folder: Some(folder), tasks: Vec::new() })
}
