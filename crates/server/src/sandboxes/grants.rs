//! What each sandbox's VM is granted: its network, and its share of the CPUs and the disk.

use ramet_manager::{DiskLimits, Grants, RestoreOptions, State, VmInfo};

use super::registry::Sandboxes;
use crate::error::Result;
use crate::network::Offer;
use crate::record::{Limits, Record};
use crate::sandbox::Locked;

impl Sandboxes {
    pub fn network_offer(&self) -> Offer<'_> {
        Offer {
            policy: self.settings.grants.network.as_ref(),
            is_host: ramet_net::is_host,
            names: &self.settings.names,
        }
    }

    /// What this server gives a sandbox that has had `held`, or a new one. A default follows the
    /// free space, which the sandbox's own writes have lowered, so it replaces no earlier limit.
    pub(super) fn limits_for(&self, held: Option<&Limits>) -> Limits {
        let set = self.settings.grants.disk;
        let otherwise = held.map_or(self.disk_limits, |held| held.disk);
        let disk = DiskLimits {
            max_written_bytes: set.max_written_bytes.or(otherwise.max_written_bytes),
            reserve_bytes: set.reserve_bytes.or(otherwise.reserve_bytes),
        };
        Limits { cpu: self.settings.grants.cpu.clone(), disk }
    }

    pub(super) fn grants_for(&self, record: &Record) -> Grants {
        let Limits { cpu, disk } = self.limits_for(record.limits.as_ref());
        Grants { cpu, disk, network: record.spec.policy.clone(), ..Grants::default() }
    }

    /// With the size named, a clone cannot have more memory than was claimed for it.
    pub(super) fn restore_options(&self, record: &Record, memory: u64) -> RestoreOptions {
        RestoreOptions {
            memory: Some(memory),
            grants: self.grants_for(record),
            ..Default::default()
        }
    }

    /// Whether `vm` has exactly what this server gives the sandbox.
    pub(super) fn has_current_grants(&self, record: &Record, vm: &VmInfo) -> bool {
        let held = record.limits.as_ref();
        vm.network == record.spec.policy && held == Some(&self.limits_for(held))
    }

    /// Gives its VM what it is due. One that has a process is left hibernated, since grants take
    /// effect with the next, and so that no connection outlives the rule that let it through.
    pub(super) fn apply_grants(&self, sandbox: &Locked, vm: &VmInfo) -> Result<()> {
        let record = sandbox.record();
        if self.has_current_grants(&record, vm) {
            return Ok(());
        }
        if matches!(vm.state, State::Running | State::Paused) {
            self.ramet.hibernate(&sandbox.vm)?;
        }
        self.ramet.set_grants(&sandbox.vm, self.grants_for(&record))?;
        let limits = self.limits_for(record.limits.as_ref());
        self.note(sandbox, |record| record.limits = Some(limits));
        Ok(())
    }
}
