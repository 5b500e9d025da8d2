//! What the state of a VM, which only the manager keeps, means for its sandbox.
//!
//! A VM also changes without the server: a guest powers off, and an operator has the command line.
//! So whenever the server needs a sandbox's status, it asks, and sets the sandbox's timers to match.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use ramet_manager::{ErrorKind, State, VmInfo};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::registry::Sandboxes;
use crate::error::{Error, Result};
use crate::record::{Record, deadline};
use crate::sandbox::{Locked, Sandbox};

/// All that E2B's API tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Running,
    Paused,
}

/// A sandbox at one moment.
pub struct Described {
    pub record: Arc<Record>,
    pub status: Status,
    pub disk_bytes: u64,
}

impl Status {
    /// What the server last saw or asked for.
    pub(super) fn expected_of(record: &Record) -> Self {
        if record.paused_at.is_some() { Self::Paused } else { Self::Running }
    }

    /// `None` if the sandbox has ended.
    fn of_sandbox(vm: State, record: &Record) -> Option<Self> {
        // Its client wants it kept when it stops running, and its disk is still there.
        if vm == State::Stopped && record.spec.pause_on_timeout.is_some() {
            return Some(Self::Paused);
        }
        Self::of(vm, Self::expected_of(record))
    }

    fn of(vm: State, expected: Self) -> Option<Self> {
        match vm {
            State::Running => Some(Self::Running),
            State::Hibernated | State::Paused => Some(Self::Paused),
            State::Stopped if expected == Self::Paused => Some(Self::Paused),
            State::Stopped | State::Quarantined => None,
            // Another command is changing it, or it is damaged. Neither proves that it has ended.
            _ => Some(expected),
        }
    }
}

impl Described {
    /// Without asking the manager: for a sandbox that has just been started or refreshed.
    pub fn as_last_seen(sandbox: &Sandbox) -> Self {
        let record = sandbox.record();
        let status = Status::expected_of(&record);
        Self { record, status, disk_bytes: sandbox.disk_bytes.load(Relaxed) }
    }
}

impl Sandboxes {
    /// Does not wait for a change under way, and gives the status from before it.
    pub fn describe(&self, sandbox: &Sandbox) -> Result<Described> {
        if let Some(locked) = self.try_lock(sandbox) {
            self.refresh(&locked)?;
        }
        Ok(Described::as_last_seen(sandbox))
    }

    pub fn describe_all(&self) -> Result<Vec<Described>> {
        let vms = self.ramet.list()?;
        let states: BTreeMap<_, _> = vms.iter().map(|vm| (&vm.name, vm.state)).collect();
        let mut all = Vec::new();
        for sandbox in self.all() {
            let mut described = Described::as_last_seen(&sandbox);
            let status =
                states.get(&sandbox.vm).and_then(|vm| Status::of_sandbox(*vm, &described.record));
            if status != Some(described.status) {
                // The list may be older than the record, so the VM is asked about again.
                match self.describe(&sandbox) {
                    Ok(fresh) => described = fresh,
                    Err(_) if self.get(&sandbox.id).is_err() => continue,
                    Err(_) => {}
                }
            }
            all.push(described);
        }
        Ok(all)
    }

    /// Waits for any change under way, and fails unless the sandbox is running then.
    pub fn check_running(&self, sandbox: &Sandbox) -> Result<()> {
        match self.settled_status(sandbox)? {
            Some(Status::Running) => Ok(()),
            _ => Err(Error::not_running(&sandbox.id)),
        }
    }

    /// Its status once any change under way is over, or `None` if it has ended.
    pub(super) fn settled_status(&self, sandbox: &Sandbox) -> Result<Option<Status>> {
        match self.lock(sandbox).and_then(|locked| self.refresh(&locked)) {
            Ok((_, status)) => Ok(Some(status)),
            Err(_) if self.get(&sandbox.id).is_err() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Asks the manager about its VM. A sandbox whose VM has ended is removed, and is an error.
    pub(super) fn refresh(&self, sandbox: &Locked) -> Result<(VmInfo, Status)> {
        let expected = Status::expected_of(&sandbox.record());
        let vm = match self.ramet.inspect(&sandbox.vm) {
            Ok(vm) => Some(vm),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let status = vm.as_ref().and_then(|vm| Status::of_sandbox(vm.state, &sandbox.record()));
        let (Some(vm), Some(status)) = (vm, status) else {
            self.remove(sandbox, "its VM is not running")?;
            return Err(Error::no_such_sandbox(&sandbox.id));
        };
        account_for(sandbox, &vm);
        if status != expected {
            self.note(sandbox, |record| match status {
                Status::Paused => record.paused_at = Some(Timestamp::now()),
                Status::Running => {
                    record.paused_at = None;
                    record.deadline = record.deadline.max(deadline(None));
                }
            });
        }
        Ok((vm, status))
    }

    /// Counts and logs that `operation` has started its VM.
    pub(super) fn report_start(&self, operation: &str, sandbox: &Sandbox, vm: &VmInfo) {
        account_for(sandbox, vm);
        self.metrics.started(operation, vm);
        tracing::info!(
            event = operation,
            sandbox = sandbox.id,
            template = sandbox.record().spec.template.name,
            timings_us.json = %json!(vm.timings_us),
            fallback = vm.restore.as_ref().and_then(|restore| restore.fallback.as_deref()),
            uncapped = vm.uncapped.as_deref(),
        );
    }
}

fn account_for(sandbox: &Sandbox, vm: &VmInfo) {
    let memory = match vm.state {
        State::Damaged => return,
        State::Hibernated | State::Stopped => 0,
        _ => vm.memory_bytes,
    };
    sandbox.claimed_memory.store(memory, Relaxed);
    sandbox.disk_bytes.store(vm.disk_bytes, Relaxed);
}

/// For calls that need a running sandbox. The manager refuses a VM that is not, but in its words.
pub(super) fn unpaused_record(sandbox: &Locked) -> Result<Arc<Record>> {
    let record = sandbox.record();
    if record.paused_at.is_some() {
        let why = format_args!("sandbox {} is paused; connect to it first", sandbox.id);
        return Err(Error::conflict(why));
    }
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_has_the_status_of_its_vm() {
        for expected in [Status::Running, Status::Paused] {
            assert_eq!(Status::of(State::Running, expected), Some(Status::Running));
            assert_eq!(Status::of(State::Hibernated, expected), Some(Status::Paused));
            assert_eq!(Status::of(State::Quarantined, expected), None);
        }
    }

    #[test]
    fn a_vm_that_is_changing_or_damaged_is_left_alone() {
        use State::*;
        for expected in [Status::Running, Status::Paused] {
            for state in [Creating, Hibernating, Waking, Starting, Restoring, Damaged] {
                assert_eq!(Status::of(state, expected), Some(expected), "{state}");
            }
        }
    }

    #[test]
    fn a_stopped_vm_is_kept_only_if_a_client_paused_it() {
        assert_eq!(Status::of(State::Stopped, Status::Paused), Some(Status::Paused));
        assert_eq!(Status::of(State::Stopped, Status::Running), None);
    }
}
