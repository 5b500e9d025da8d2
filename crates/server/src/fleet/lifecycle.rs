//! What clients do to sandboxes: create, fork, pause, resume, snapshot, rewind and kill.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ramet_manager::{Clones, ErrorKind, Grants, RestoreOptions, State, VmInfo};
use serde_json::json;

use super::templates::Template;
use super::{Admitted, Fleet, Keep, Phase, Record, Sandbox, Snapshot, Spec, Turn, deadline, lock};
use crate::network::{self, Update};
use crate::{Error, Result, log};

const POWER_OFF_PATIENCE: Duration = Duration::from_secs(20);

impl Fleet {
    pub fn create(&self, record: Record) -> Result<Arc<Record>> {
        let (snapshot, options) =
            (record.spec.template.snapshot.clone(), self.options(&record.spec));
        let clone = |names| self.ramet.clone_snapshot(&snapshot, names, options);
        Ok(self.start("create", vec![record], clone)?.remove(0))
    }

    pub fn fork(&self, of: &Sandbox, count: u8, timeout: Option<u32>) -> Result<Vec<Arc<Record>>> {
        let _turn = of.take_turn()?;
        let spec = &running(of)?.spec;
        self.check_network(spec)?;
        let records = (0..count).map(|_| Record::new(spec.clone(), timeout));
        let fork = |names| self.ramet.fork(&of.vm, names, self.options(spec));
        self.start("fork", records.collect::<Result<_>>()?, fork)
    }

    /// Records come first, so that a server that is killed midway leaves no VM that has none.
    fn start(
        &self,
        operation: &str,
        records: Vec<Record>,
        clone: impl FnOnce(Clones) -> ramet_manager::Result<Vec<VmInfo>>,
    ) -> Result<Vec<Arc<Record>>> {
        let sandboxes = match self.admit(records)? {
            Admitted::Now(sandboxes) => sandboxes,
            Admitted::Before(record) => return Ok(vec![record]),
        };
        let start = || {
            let _place = tokio::runtime::Handle::current().block_on(self.starts.acquire());
            sandboxes.iter().try_for_each(|new| self.shelf.put(&new.id, &*new.record(), false))?;
            Ok(clone(Clones::Each(sandboxes.iter().map(|new| new.vm.clone()).collect()))?)
        };
        let undo = |_: &Error| sandboxes.iter().for_each(|new| _ = self.kill(new, "failed"));
        let started = start().inspect_err(undo)?.into_iter().zip(&sandboxes).map(|(vm, new)| {
            self.announce(operation, new, &vm);
            // The file still says "creating". Whoever reads it asks the VM in any case.
            new.amend(|record| record.phase = Phase::Running)
        });
        Ok(started.collect())
    }

    /// A deadline only ever moves later by this. Returns whether it had been paused.
    pub fn resume(&self, sandbox: &Sandbox, timeout: Option<u32>, keep: Keep) -> Result<bool> {
        let (turn, until) = (sandbox.take_turn()?, deadline(timeout));
        let record = sandbox.record();
        if record.phase == Phase::Running {
            self.update((sandbox, &turn), |record| record.deadline = record.deadline.max(until))?;
            return Ok(false);
        }
        self.check_network(&record.spec)?;
        let wake = || self.wake(sandbox, keep);
        let change =
            |record: &mut Record| (record.phase, record.deadline) = (Phase::Running, until);
        self.announce("resume", sandbox, &self.claiming((sandbox, &turn), change, wake)?);
        Ok(true)
    }

    /// The record has the last word on the network, in case a change to it was cut short.
    fn wake(&self, sandbox: &Sandbox, keep: Keep) -> Result<VmInfo> {
        let (vm, spec) = (self.ramet.inspect(&sandbox.vm)?, &sandbox.record().spec);
        if vm.network != spec.policy {
            self.ramet.set_network(&sandbox.vm, spec.policy.clone())?;
        }
        if vm.state != State::Stopped {
            let vm = self.ramet.resume(&sandbox.vm)?;
            if keep == Keep::Everything {
                return Ok(vm);
            }
            self.ramet.stop(&sandbox.vm, POWER_OFF_PATIENCE)?;
        }
        Ok(self.ramet.start(&sandbox.vm, self.options(spec).grants)?)
    }

    /// A running VM is hibernated and woken, so that no connection outlives the rule that let it
    /// through. The record changes in between: it never names rules that a running VM lacks.
    pub fn set_network(&self, sandbox: &Sandbox, update: Update) -> Result<()> {
        let turn = sandbox.take_turn()?;
        let mut spec = sandbox.record().spec.clone();
        let (asked, offered) = (update.internet, self.settings.grants.network.as_ref());
        spec.network = update.onto(spec.network);
        let policy = spec.network.policy(asked, offered, ramet_net::is_host)?;
        let is_new = std::mem::replace(&mut spec.policy, policy) != spec.policy;
        spec.check_size()?;
        let must_wake = is_new && sandbox.record().phase == Phase::Running;
        if must_wake {
            self.ramet.hibernate(&sandbox.vm)?;
        }
        let finish = || {
            if is_new {
                self.ramet.set_network(&sandbox.vm, spec.policy.clone())?;
            }
            // A hibernated VM survives a power cut, and its rules must too.
            self.shelf.put(&sandbox.id, &*sandbox.amend(|record| record.spec = spec), true)?;
            if must_wake {
                self.announce("network", sandbox, &self.wake(sandbox, Keep::Everything)?);
            }
            Ok(())
        };
        let outcome = finish();
        drop(turn);
        // One that did not wake is now a paused sandbox.
        outcome.inspect_err(|_| _ = self.look(sandbox))
    }

    /// The server that made a sandbox may have granted more than this one does.
    fn check_network(&self, spec: &Spec) -> Result<()> {
        let offered = self.settings.grants.network.as_ref();
        if spec
            .policy
            .as_ref()
            .is_none_or(|held| network::covers(offered, held, ramet_net::is_host))
        {
            return Ok(());
        }
        Err(Error::conflict(
            "the sandbox has more network than this server now grants; call update_network first",
        ))
    }

    pub fn pause(&self, sandbox: &Sandbox, keep: Keep) -> Result<()> {
        self.pause_in_turn((sandbox, &sandbox.take_turn()?), keep)
    }

    pub(super) fn pause_in_turn(
        &self,
        (sandbox, turn): (&Sandbox, &Turn),
        keep: Keep,
    ) -> Result<()> {
        let paused = Record {
            phase: Phase::Paused,
            deadline: Timestamp::now(),
            ..(*running(sandbox)?).clone()
        };
        // Without this, a VM that a killed server had stopped would pass for one that had died.
        self.shelf.put(&sandbox.id, &paused, true)?;
        let outcome = match keep {
            Keep::Everything => self.ramet.hibernate(&sandbox.vm).map(drop),
            Keep::Disk => self.ramet.stop(&sandbox.vm, POWER_OFF_PATIENCE).map(drop),
        };
        if let Err(error) = outcome {
            return self.update((sandbox, turn), |_| {}).and(Err(error.into()));
        }
        sandbox.amend(|record| *record = paused);
        log::event("pause", json!({ "sandbox": sandbox.id }));
        Ok(())
    }

    /// For its deadline and its retention.
    pub fn adjust(&self, sandbox: &Sandbox, change: impl FnOnce(&mut Record)) -> Result<()> {
        self.update((sandbox, &sandbox.take_turn()?), change).map(drop)
    }

    pub fn snapshot(&self, sandbox: &Sandbox, name: Option<String>) -> Result<Snapshot> {
        let _turn = sandbox.take_turn()?;
        self.templates.save(sandbox, &running(sandbox)?.spec.template, name)
    }

    /// Puts it back to its template, or to another. It keeps its id, its tokens and its deadline.
    pub fn rewind(&self, sandbox: &Sandbox, to: Option<Template>) -> Result<VmInfo> {
        let turn = sandbox.take_turn()?;
        let mut spec = running(sandbox)?.spec.clone();
        if let Some(to) = to.filter(|to| to.snapshot != spec.template.snapshot) {
            spec.template =
                Template { env: to.env.into_iter().chain(spec.template.env).collect(), ..to };
        }
        let (snapshot, options) = (spec.template.snapshot.clone(), self.options(&spec));
        let restore = || Ok(self.ramet.restore(&sandbox.vm, &snapshot, options)?);
        let vm = self.claiming((sandbox, &turn), |record| record.spec = spec, restore)?;
        self.announce("rewind", sandbox, &vm);
        Ok(vm)
    }

    pub fn kill(&self, sandbox: &Sandbox, why: &str) -> Result<()> {
        // A change under way may be waiting for the guest, and this ends that wait.
        let turn = sandbox.turn.try_lock().or_else(|_| {
            _ = self.ramet.remove(&sandbox.vm, true);
            sandbox.take_turn()
        })?;
        self.kill_in_turn((sandbox, &turn), why)
    }

    pub(super) fn kill_in_turn(&self, (sandbox, _): (&Sandbox, &Turn), why: &str) -> Result<()> {
        match self.ramet.remove(&sandbox.vm, true) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => sandbox.amend(|record| record.phase = Phase::Gone),
        };
        lock(&self.sandboxes).remove(&sandbox.id);
        log::event("end", json!({ "sandbox": sandbox.id, "why": why }));
        self.shelf.remove(&sandbox.id)
    }

    fn options(&self, spec: &Spec) -> RestoreOptions {
        let grants = Grants { network: spec.policy.clone(), ..self.settings.grants.clone() };
        // With the size named, a template that the operator replaces cannot slip past the limit.
        RestoreOptions { memory: Some(spec.template.memory), grants, ..Default::default() }
    }

    fn announce(&self, operation: &str, sandbox: &Sandbox, vm: &VmInfo) {
        sandbox.amend(|record| record.disk = vm.disk_bytes);
        self.metrics.started(operation, vm);
        let fallback = vm.restore.as_ref().and_then(|restore| restore.fallback.as_ref());
        let facts = json!({
            "sandbox": sandbox.id,
            "template": sandbox.record().spec.template.name,
            "timings_us": vm.timings_us,
            "fallback": fallback,
            "uncapped": vm.uncapped,
        });
        log::event(operation, facts);
    }
}

fn running(sandbox: &Sandbox) -> Result<Arc<Record>> {
    let paused = || format!("sandbox {} is paused; connect to it first", sandbox.id);
    Some(sandbox.record())
        .filter(|record| record.phase == Phase::Running)
        .ok_or_else(|| Error::conflict(paused()))
}
