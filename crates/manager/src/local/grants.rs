//! Puts into a VM's record what this host grants it.

use std::time::SystemTime;

use ramet_hypervisor::Platform;

use super::Local;
use super::cgroup::Parent;
use super::store::{Layers, Spec};
use super::vm::Record;
use crate::error::Context;
use crate::name::Id;
use crate::{CpuLimits, Error, Grants, Result, State};

impl Local {
    pub(super) fn new_record(
        &self,
        spec: Spec,
        platform: Platform,
        grants: Grants,
        throwaway: bool,
    ) -> Result<Record> {
        let mut record = Record {
            serial: 0,
            id: Id::random(),
            state: State::Creating,
            reason: None,
            throwaway,
            created: SystemTime::now(),
            spec,
            platform,
            grants: Grants::default(),
            cgroup: Err(String::new()),
            api: 0,
            landlock: false,
            disk: Layers::default(),
            origin: None,
            parent: None,
            generation: Id::random(),
            restore: None,
            timings: Vec::new(),
            ports: Vec::new(),
        };
        self.regrant(&mut record, grants)?;
        Ok(record)
    }

    /// Prepares a record for a new VMM on this host as it is now.
    pub(super) fn regrant(&self, record: &mut Record, grants: Grants) -> Result<()> {
        record.grants = grants.or(record.grants.clone());
        record.grants.cpu.policy(record.spec.vcpus)?;
        if record.spec.linux.is_none()
            && (record.grants.network.is_some() || !record.grants.ports.is_empty())
        {
            return Err(Error::invalid(
                "a bare VM has no network; leave out --net, --allow and -p",
            ));
        }
        record.ports.clear();
        record.cgroup = Parent::find(&self.config).map(|parent| parent.leaf(record.id));
        record.api = ramet_vmm::api::VERSION;
        Ok(())
    }

    /// Whether the host can grant what the record asks for. With no cgroup, that is only the default.
    pub(super) fn check_grants(&self, record: &Record) -> Result<()> {
        let (cpu, fence) = (&record.grants.cpu, self.config.cpu_fence.as_ref());
        match &record.cgroup {
            Ok(leaf) => leaf.admit(cpu.cpus.as_ref(), fence).map(drop),
            Err(_) if *cpu == CpuLimits::default() && fence.is_none() => Ok(()),
            Err(why) => Err(why).cannot("apply the CPU limits"),
        }
    }
}
