//! Makes sandboxes, from a template or from another sandbox, and makes snapshots of them.

use std::sync::Arc;

use ramet_manager::{Clones, VmInfo};

use super::registry::{Admitted, Sandboxes, log_failure};
use super::status::{Described, unpaused_record};
use crate::error::Result;
use crate::record::{Record, Snapshot, Spec};
use crate::sandbox::Sandbox;

impl Sandboxes {
    /// A repeated idempotency key gets the first one's sandbox.
    pub fn create(
        &self,
        spec: Spec,
        timeout: Option<u32>,
        idempotency_key: Option<String>,
    ) -> Result<Described> {
        let template = spec.template.clone();
        let record =
            Record { idempotency_key, ..Record::new(spec, timeout, self.limits_for(None))? };
        let options = self.restore_options(&record, template.memory);
        let clone = |names| self.ramet.clone_snapshot(&template.snapshot, names, options);
        Ok(self.start("create", vec![record], clone)?.remove(0))
    }

    pub fn fork(
        &self,
        parent: &Sandbox,
        count: u8,
        timeout: Option<u32>,
    ) -> Result<Vec<Described>> {
        let parent = self.lock(parent)?;
        let spec = &unpaused_record(&parent)?.spec;
        let new_record = || Record::new(spec.clone(), timeout, self.limits_for(None));
        let options = self.restore_options(&new_record()?, spec.template.memory);
        let records = (0..count).map(|_| new_record()).collect::<Result<_>>()?;
        self.start("fork", records, |names| self.ramet.fork(&parent.vm, names, options))
    }

    pub fn snapshot(&self, sandbox: &Sandbox, name: Option<String>) -> Result<Snapshot> {
        let sandbox = self.lock(sandbox)?;
        let record = unpaused_record(&sandbox)?;
        self.check_disk_reserve()?;
        self.templates.save(&record, name)
    }

    /// Starts all of them or none.
    fn start(
        &self,
        operation: &str,
        records: Vec<Record>,
        clone: impl FnOnce(Clones) -> ramet_manager::Result<Vec<VmInfo>>,
    ) -> Result<Vec<Described>> {
        let new = match self.admit(records)? {
            Admitted::New(sandboxes) => sandboxes,
            Admitted::Existing(sandbox) => return Ok(vec![self.describe(&sandbox)?]),
        };
        let vms = self.start_vms(&new, clone).inspect_err(|_| self.discard(&new))?;
        let mut started = Vec::new();
        for (sandbox, vm) in new.iter().zip(&vms) {
            self.report_start(operation, sandbox, vm);
            started.push(Described::as_last_seen(sandbox));
            self.publish(sandbox);
        }
        Ok(started)
    }

    /// Records come first, so that a server that is killed midway leaves no VM that has none.
    fn start_vms(
        &self,
        new: &[Arc<Sandbox>],
        clone: impl FnOnce(Clones) -> ramet_manager::Result<Vec<VmInfo>>,
    ) -> Result<Vec<VmInfo>> {
        let _slot = tokio::runtime::Handle::current().block_on(self.start_slots.acquire());
        for sandbox in new {
            self.store(&sandbox.record())?;
        }
        Ok(clone(Clones::Each(new.iter().map(|sandbox| sandbox.vm.clone()).collect()))?)
    }

    fn discard(&self, failed: &[Arc<Sandbox>]) {
        for sandbox in failed {
            if let Err(error) = self.remove(&sandbox.lock(), "failed") {
                log_failure(sandbox, &error);
            }
        }
    }
}
