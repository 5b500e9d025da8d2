//! Looking at a VM without its lock.

use std::path::Path;

use super::{Record, Vm, Vmm, missing, open_folder, path_of, read_record};
use crate::error::{Context, found};
use crate::info::timestamp;
use crate::local::cgroup::Leaf;
use crate::local::store::Folder;
use crate::state::Action;
use crate::{Error, Name, Result, VmInfo};

/// A VM as it was at one moment. Nothing stops it from changing.
#[derive(Debug)]
pub struct Seen {
    pub name: Name,
    pub folder: Folder,
    pub record: Record,
}

impl Seen {
    /// Does not wait for a command that is working on the VM.
    pub fn look(home: &Path, name: &Name) -> Result<Self> {
        let folder = open_folder(home, name)?;
        let record = read_record(&folder)?;
        let lives = Vmm(&folder).pid()?.is_some();
        let sound = record.as_ref().is_some_and(|r| r.state.recovery(r.throwaway, lives).is_none());
        if sound || !folder.try_lock().cannot("lock a VM")? {
            return Ok(Self {
                name: name.clone(),
                folder,
                record: record.ok_or_else(|| missing(name))?,
            });
        }
        Vm::recovered(name, folder)?;
        Self::peek(home, name)?.ok_or_else(|| missing(name))
    }

    /// As it is stored, with nothing put right.
    pub fn peek(home: &Path, name: &Name) -> Result<Option<Self>> {
        let Some(folder) = found(Folder::open(path_of(home, name))).cannot("open a VM")? else {
            return Ok(None);
        };
        Ok(read_record(&folder)?.map(|record| Self { name: name.clone(), folder, record }))
    }

    pub fn vmm(&self) -> Vmm<'_> {
        Vmm(&self.folder)
    }

    pub fn permit(&self, action: Action) -> Result<()> {
        let Record { state, reason, api, .. } = &self.record;
        let because = reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        state.permit(action, &self.name).map_err(|error| error.with(because))?;
        if state.is_live() && *api != ramet_vmm::api::VERSION && action != Action::Stop {
            let advice = "use that version on it, or stop and start it";
            return Err(Error::failed(format_args!(
                "another version of Ramet runs {}; {advice}",
                self.name
            )));
        }
        Ok(())
    }

    pub fn info(&self) -> Result<VmInfo> {
        let Record { spec, cgroup, state, .. } = &self.record;
        let (pid, live) = (self.vmm().pid()?, state.is_live());
        let snapshot = self.record.origin.as_ref().and_then(|origin| origin.name.clone());
        let confinement = live.then(|| ramet_vmm::process::measures(self.record.landlock));
        Ok(VmInfo {
            name: self.name.clone(),
            state: *state,
            reason: self.record.reason.clone(),
            waiting: self
                .folder
                .read_only(super::OVERLAY)
                .is_ok_and(|disk| disk.try_lock_shared().is_err())
                .then(|| "its disk is waiting for room".into()),
            pid: pid.map(|pid| pid.as_raw_nonzero().get().cast_unsigned()),
            created: timestamp(self.record.created),
            image: spec.image(),
            snapshot: snapshot.filter(|name| !name.is_internal()),
            cpus: spec.vcpus,
            memory_bytes: spec.layout.bytes(),
            max_memory_bytes: spec.layout.capacity,
            disk_bytes: spec
                .linux
                .as_ref()
                .map_or(0, |linux| linux.disk_pages * ramet_snapshot::PAGE),
            generation_id: self.record.generation.to_string(),
            cgroup: cgroup.as_ref().ok().filter(|_| live).map(Leaf::cpu_folder),
            uncapped: cgroup.as_ref().err().cloned(),
            cpu: self.record.grants.cpu.policy(spec.vcpus)?,
            network: self.record.grants.network.clone(),
            requested_ports: self.record.grants.ports.clone(),
            ports: if live { self.record.ports.clone() } else { Vec::new() },
            confinement: confinement.unwrap_or_default(),
            restore: self.record.restore.clone(),
            timings_us: self.record.timings.iter().cloned().collect(),
            usage: None,
        })
    }
}
