//! Listing and inspecting VMs and snapshots.

use super::Local;
use super::store::names_in;
use super::vm::Seen;
use crate::error::Context;
use crate::info::micros;
use crate::{ErrorKind, Name, Result, SnapshotInfo, Usage, VmInfo};

impl Local {
    pub fn list(&self) -> Result<Vec<VmInfo>> {
        still_there(self.vm_names()?.into_iter().map(|name| self.inspect(name)))
    }

    pub fn inspect(&self, name: Name) -> Result<VmInfo> {
        let vm = Seen::look(&self.config.home, &name)?;
        let info = vm.info()?;
        let throttled = vm.record.cgroup.as_ref().ok().and_then(|leaf| leaf.throttled());
        let throttled_us = throttled.map_or(0, micros);
        Ok(VmInfo {
            usage: info.pid.and_then(usage).map(|usage| Usage { throttled_us, ..usage }),
            ..info
        })
    }

    pub fn list_snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let names = self.snapshots.names()?.into_iter().filter(|name| !name.is_internal());
        still_there(names.map(|name| self.inspect_snapshot(name)))
    }

    /// Refuses early what publishing would refuse at the end.
    pub fn check_snapshot_name(&self, name: Name, replace: bool) -> Result<()> {
        let is_taken = !replace && self.snapshots.contains(&name);
        if is_taken { Err(self.snapshots.taken(&name)) } else { Ok(()) }
    }

    /// False too for a snapshot that is damaged, or that this host's CPU cannot run any more.
    pub fn can_restore(&self, name: Name) -> Result<bool> {
        let Ok(snapshot) = self.snapshot(&name) else { return Ok(false) };
        Ok(snapshot.manifest.check_runs_on(&self.facts()?.platform).is_ok())
    }

    pub fn inspect_snapshot(&self, name: Name) -> Result<SnapshotInfo> {
        Ok(self.snapshot(&name)?.info(&name))
    }

    pub fn verify_snapshot(&self, name: Name) -> Result<()> {
        self.snapshot(&name)?.verify(true)
    }

    pub fn pin_snapshot(&self, name: Name, holder: Name) -> Result<Name> {
        let snapshot = self.snapshot(&name)?;
        let pin = Name::internal(&format!("pin-{holder}"), snapshot.manifest.id);
        let staging = super::Staging::new(&self.config.home)?;
        for file in snapshot.folder.names().cannot("list a snapshot's files")? {
            staging.0.link_from(&snapshot.folder, &file).cannot("pin a snapshot")?;
        }
        match self.snapshots.publish(&staging, &pin, false) {
            Err(error) if error.kind() != ErrorKind::Taken => Err(error),
            _ => Ok(pin),
        }
    }

    pub fn pins(&self, holder: Name) -> Result<Vec<Name>> {
        let is_pin = |name: &Name| name.as_str().starts_with(&format!("_pin-{holder}-"));
        Ok(self.snapshots.names()?.into_iter().filter(is_pin).collect())
    }

    pub fn free_disk_bytes(&self) -> Result<u64> {
        let home = std::fs::File::open(&self.config.home).cannot("open the home folder")?;
        Ok(ramet_devices::free_bytes(&home))
    }

    pub fn remove_snapshot(&self, name: Name) -> Result<()> {
        self.snapshots.remove(&name)
    }

    /// Whether a cold boot of the VM takes the stock kernel.
    pub fn boots_stock_kernel(&self, name: Name) -> Result<bool> {
        Ok(Seen::look(&self.config.home, &name)?.record.spec.boot.stock)
    }

    pub(super) fn vm_names(&self) -> Result<Vec<Name>> {
        let names = names_in(&self.config.home.join("vms")).cannot("list VMs")?;
        Ok(names.into_iter().filter_map(|name| name.try_into().ok()).collect())
    }
}

/// Leaves out what was removed between the listing and the look.
pub(super) fn still_there<T>(all: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    all.filter(|one| !one.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound))
        .collect()
}

fn usage(pid: u32) -> Option<Usage> {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let (stat, statm) = (read("stat")?, read("statm")?);
    // User and system time are the 12th and 13th fields after the name.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: u64 = times.filter_map(|field| field.parse::<u64>().ok()).sum();
    let mut pages = statm.split_whitespace().skip(1).map(|field| field.parse::<u64>().ok());
    let (resident, shared) = (pages.next()??, pages.next()??);
    Some(Usage {
        cpu_us: ticks * 1_000_000 / rustix::param::clock_ticks_per_second(),
        throttled_us: 0,
        private_bytes: resident.saturating_sub(shared) * ramet_snapshot::PAGE,
    })
}
