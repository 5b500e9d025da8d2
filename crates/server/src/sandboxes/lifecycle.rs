//! What clients do to a sandbox that exists: reach, pause, resume, rewind, change and kill it.

use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jiff::Timestamp;
use ramet_manager::{State, VmInfo};
use ramet_protocol::service::Service;

use super::registry::Sandboxes;
use super::status::{Status, unpaused_record};
use crate::error::{Error, Result};
use crate::network::Update;
use crate::record::{Keep, Record, Template, deadline};
use crate::sandbox::{Locked, Sandbox};
use crate::store::Durability;
use crate::sync::lock;

const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(20);

impl Sandboxes {
    /// Opens a stream to its agent. The manager is asked for its state only if that fails.
    pub fn request(&self, sandbox: &Sandbox, service: &Service) -> Result<UnixStream> {
        self.ramet.request(&sandbox.vm, service).or_else(|_| {
            // It may have been in the middle of a change, or have stopped by itself.
            self.check_running(sandbox)?;
            self.ramet.request(&sandbox.vm, service).map_err(Error::unreachable)
        })
    }

    /// As [`Self::request`], for a client's traffic, which a paused sandbox may be set to resume on.
    pub fn request_or_resume(&self, sandbox: &Sandbox, service: &Service) -> Result<UnixStream> {
        self.request(sandbox, service).or_else(|error| {
            let resumes = sandbox.record().spec.resume_on_traffic;
            if !resumes || self.settled_status(sandbox)?.is_none() {
                return Err(error);
            }
            self.resume(sandbox, None, Keep::Everything)?;
            self.request(sandbox, service)
        })
    }

    /// A deadline only ever moves later by this. Returns the status that it had.
    pub fn resume(&self, sandbox: &Sandbox, timeout: Option<u32>, keep: Keep) -> Result<Status> {
        let sandbox = self.lock(sandbox)?;
        let until = deadline(timeout);
        let (vm, status) = self.refresh(&sandbox)?;
        if status == Status::Running {
            self.update(&sandbox, |record| record.deadline = record.deadline.max(until))?;
        } else {
            let memory = sandbox.record().spec.template.memory;
            let vm = self.with_memory(&sandbox, memory, || self.wake(&sandbox, &vm, keep))?;
            self.note(&sandbox, |record| {
                record.paused_at = None;
                record.deadline = until;
            });
            self.report_start("resume", &sandbox, &vm);
        }
        *lock(&sandbox.retry) = None;
        Ok(status)
    }

    /// Brings its VM to run, with the grants that it is due.
    pub(super) fn wake(&self, sandbox: &Locked, vm: &VmInfo, keep: Keep) -> Result<VmInfo> {
        self.apply_grants(sandbox, vm)?;
        if vm.state != State::Stopped {
            let vm = self.ramet.resume(&sandbox.vm)?;
            if keep == Keep::Everything {
                return Ok(vm);
            }
            self.power_off(sandbox)?;
        }
        Ok(self.ramet.start(&sandbox.vm, self.grants_for(&sandbox.record()))?)
    }

    /// A running VM is hibernated and woken. The record changes in between, so it never names rules
    /// that a running VM lacks.
    pub fn set_network(&self, sandbox: &Sandbox, update: Update) -> Result<()> {
        let sandbox = self.lock(sandbox)?;
        let (vm, status) = self.refresh(&sandbox)?;
        let mut record = Record::clone(&sandbox.record());
        let internet = update.internet;
        record.spec.network = update.onto(record.spec.network);
        record.spec.policy = record.spec.network.policy(internet, self.network_offer())?;
        record.spec.check_size()?;

        let must_wake = status == Status::Running && vm.network != record.spec.policy;
        let vm = if must_wake { self.ramet.hibernate(&sandbox.vm)? } else { vm };
        // A hibernated VM survives a power cut, and its rules must too.
        let stored = self.folder.put(&record, Durability::Synced);
        if stored.is_ok() {
            sandbox.edit(|current| *current = record);
        }
        if must_wake {
            let woken = self.wake(&sandbox, &vm, Keep::Everything);
            // One that did not wake is now a paused sandbox.
            let vm = woken.inspect_err(|_| _ = self.refresh(&sandbox))?;
            self.report_start("network", &sandbox, &vm);
        } else if matches!(vm.state, State::Hibernated | State::Stopped) {
            self.apply_grants(&sandbox, &vm)?;
        }
        stored
    }

    /// If this fails, the sandbox runs on.
    pub fn pause(&self, sandbox: &Sandbox, keep: Keep) -> Result<()> {
        let sandbox = self.lock(sandbox)?;
        self.refresh(&sandbox)?;
        unpaused_record(&sandbox)?;
        self.save_and_stop(&sandbox, keep)
    }

    /// Ends its VM's process, and keeps on disk what `keep` says.
    pub(super) fn save_and_stop(&self, sandbox: &Locked, keep: Keep) -> Result<()> {
        let before = sandbox.record();
        let mut paused = Record::clone(&before);
        paused.paused_at.get_or_insert_with(Timestamp::now);
        // Without this, a VM that a killed server had stopped would pass for one that had died.
        self.store(&paused)?;
        let outcome = match keep {
            Keep::Everything => self.ramet.hibernate(&sandbox.vm).map(drop).map_err(Error::from),
            Keep::Disk => self.power_off(sandbox),
        };
        if let Err(error) = outcome {
            // A VM that went down all the same still has its disk, and is kept as paused.
            let is_down =
                self.ramet.inspect(&sandbox.vm).is_ok_and(|vm| vm.state == State::Stopped);
            self.note(sandbox, |record| {
                record.paused_at = if is_down { paused.paused_at } else { before.paused_at };
            });
            return Err(error);
        }
        sandbox.edit(|record| *record = paused);
        sandbox.claimed_memory.store(0, Relaxed);
        tracing::info!(event = "pause", sandbox = sandbox.id);
        Ok(())
    }

    fn power_off(&self, sandbox: &Locked) -> Result<()> {
        // Its guest could not write out what it has cached, and would be stopped by force.
        if let Some(why) = self.ramet.inspect(&sandbox.vm)?.waiting {
            return Err(Error::limit_reached(format_args!(
                "sandbox {} cannot shut down while its disk waits: {why}",
                sandbox.id
            )));
        }
        // This may take longer than a shutdown is given. If it fails, the sandbox runs on.
        self.ramet.flush(&sandbox.vm)?;
        if !self.ramet.stop(&sandbox.vm, POWER_OFF_TIMEOUT)? {
            return Err(Error::failed(format_args!(
                "sandbox {} did not shut down in time, and was stopped by force; it is paused, and \
                 its disk may lack what it wrote while it was shutting down",
                sandbox.id
            )));
        }
        Ok(())
    }

    pub fn set_timeout(&self, sandbox: &Sandbox, seconds: u32) -> Result<()> {
        let sandbox = self.lock(sandbox)?;
        let (_, status) = self.refresh(&sandbox)?;
        if status == Status::Paused {
            return Err(Error::conflict(
                "a paused sandbox has no time-out; connect to it with one",
            ));
        }
        self.update(&sandbox, |record| record.deadline = deadline(Some(seconds)))?;
        *lock(&sandbox.retry) = None;
        Ok(())
    }

    pub fn set_retention(&self, sandbox: &Sandbox, seconds: Option<u32>) -> Result<()> {
        self.update(&self.lock(sandbox)?, |record| record.spec.retention = seconds)
    }

    /// Puts it back to the template that it was created from, or to another. It keeps its id, its
    /// tokens, its environment and its deadline.
    pub fn rewind(&self, sandbox: &Sandbox, to: Option<Template>) -> Result<VmInfo> {
        let sandbox = self.lock(sandbox)?;
        let record = unpaused_record(&sandbox)?;
        let created_from = &record.spec.created_from;
        let target = match to {
            Some(mut other) if other.snapshot != created_from.snapshot => {
                other.env.extend(created_from.env.clone());
                other
            }
            _ => created_from.clone(),
        };
        let options = self.restore_options(&record, target.memory);
        let restore = || Ok(self.ramet.restore(&sandbox.vm, &target.snapshot, options)?);
        let vm = self.with_memory(&sandbox, target.memory, restore)?;
        if target != record.spec.template {
            self.note(&sandbox, |record| record.spec.template = target);
        }
        self.report_start("rewind", &sandbox, &vm);
        Ok(vm)
    }

    pub fn kill(&self, sandbox: &Sandbox) -> Result<()> {
        let sandbox = match self.try_lock(sandbox) {
            Some(locked) => locked,
            None => {
                // A change under way may be waiting for the guest, and this ends that wait.
                _ = self.ramet.remove(&sandbox.vm, true);
                // That change may then have found the VM gone, and finished the job.
                let Ok(locked) = self.lock(sandbox) else { return Ok(()) };
                locked
            }
        };
        self.remove(&sandbox, "it was killed")
    }
}
