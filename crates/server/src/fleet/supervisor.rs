//! What the server does unasked: adopts the sandboxes of the one before it, and keeps deadlines.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ramet_manager::{ErrorKind, State};
use serde_json::json;

use super::{Fleet, Phase, Record, Sandbox, Turn, deadline, lock};
use crate::{Error, Result, log};

const TICK: Duration = Duration::from_millis(200);
/// Seconds until a sandbox that could be neither paused nor killed is tried again.
const RETRY: u32 = 30;

/// What a sandbox is, given its record and its VM. The manager calls a VM running only once its
/// ceiling is armed, and its recovery has dealt with every VM that did not get that far.
fn verdict(recorded: Phase, vm: Option<State>) -> Phase {
    match (vm, recorded) {
        (Some(State::Running), _) => Phase::Running,
        (Some(State::Hibernated | State::Paused), _) | (Some(State::Stopped), Phase::Paused) => {
            Phase::Paused
        }
        _ => Phase::Gone,
    }
}

impl Fleet {
    pub(super) fn adopt(&self) -> Result<()> {
        for finding in self.ramet.gc(false)? {
            log::event("recover", json!({ "finding": finding }));
        }
        let vms = self.ramet.list()?;
        for record in self.shelf.load::<Record>()? {
            let sandbox = Sandbox::new(record)?;
            lock(&self.sandboxes).insert(sandbox.id.clone(), sandbox.clone());
            let vm = vms.iter().find(|vm| vm.name == sandbox.vm);
            sandbox.amend(|record| record.disk = vm.map_or(0, |vm| vm.disk_bytes));
            let phase = self.settle((&sandbox, &sandbox.take_turn()?), vm.map(|vm| vm.state))?;
            if phase != Phase::Gone {
                log::event("adopt", json!({ "sandbox": sandbox.id, "state": phase }));
            }
        }
        Ok(())
    }

    /// Fails unless it is running. A guest can power off, and an operator can remove its VM.
    pub fn check(&self, sandbox: &Sandbox) -> Result<()> {
        match self.look(sandbox)? {
            Phase::Running => Ok(()),
            _ => Err(Error::not_running(&sandbox.id)),
        }
    }

    pub(super) fn look(&self, sandbox: &Sandbox) -> Result<Phase> {
        let Ok(turn) = sandbox.take_turn() else { return Ok(Phase::Gone) };
        let state = match self.ramet.inspect(&sandbox.vm) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            other => Some(other?.state),
        };
        match state {
            // The operator is changing it from the command line, and will leave it in some state.
            Some(State::Hibernating | State::Waking | State::Starting | State::Restoring) => {
                Ok(sandbox.record().phase)
            }
            _ => self.settle((sandbox, &turn), state),
        }
    }

    fn settle(&self, held: (&Sandbox, &Turn), vm: Option<State>) -> Result<Phase> {
        let recorded = held.0.record().phase;
        let phase = verdict(recorded, vm);
        match (recorded, phase) {
            (_, Phase::Gone) => self.kill_in_turn(held, "its VM is not running")?,
            // A pause or a resume was cut short, and the record holds no deadline.
            (Phase::Paused, Phase::Running) => {
                self.update(held, |record| {
                    (record.phase, record.deadline) = (phase, deadline(None))
                })?;
            }
            _ if recorded != phase => _ = self.update(held, |record| record.phase = phase)?,
            _ => {}
        }
        Ok(phase)
    }

    pub async fn supervise(self: Arc<Self>) {
        loop {
            for sandbox in self.all().into_iter().filter(|sandbox| is_due(sandbox)) {
                let fleet = self.clone();
                tokio::task::spawn_blocking(move || fleet.expire(&sandbox));
            }
            tokio::time::sleep(TICK).await;
        }
    }

    fn expire(&self, sandbox: &Sandbox) {
        // Whoever has its turn may be moving the deadline. The next tick will see.
        let Some(turn) = sandbox.turn.try_lock().ok().filter(|_| is_due(sandbox)) else { return };
        let (held, record) = ((sandbox, &turn), sandbox.record());
        let outcome = match record.spec.pause_on_timeout.filter(|_| record.phase == Phase::Running)
        {
            // A guest must not be able to outstay its deadline by refusing to freeze.
            Some(keep) => self
                .pause_in_turn(held, keep)
                .or_else(|why| self.kill_in_turn(held, &format!("it timed out, and {why}"))),
            None => self.kill_in_turn(held, "it timed out"),
        };
        if let Err(error) = outcome {
            log::event("error", json!({ "sandbox": sandbox.id, "error": error.to_string() }));
            sandbox.amend(|record| record.deadline = deadline(Some(RETRY)));
        }
    }
}

fn is_due(sandbox: &Sandbox) -> bool {
    sandbox.record().due().is_some_and(|due| due <= Timestamp::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_vm_that_was_armed_is_adopted_as_running() {
        use State::*;
        for recorded in [Phase::Creating, Phase::Running, Phase::Paused] {
            assert_eq!(verdict(recorded, Some(Running)), Phase::Running);
            assert_eq!(verdict(recorded, Some(Hibernated)), Phase::Paused);
            for unarmed in [Creating, Waking, Starting, Restoring, Quarantined] {
                assert_eq!(verdict(recorded, Some(unarmed)), Phase::Gone, "{unarmed}");
            }
            assert_eq!(verdict(recorded, None), Phase::Gone);
        }
    }

    #[test]
    fn a_stopped_vm_is_kept_only_if_a_client_paused_it() {
        assert_eq!(verdict(Phase::Paused, Some(State::Stopped)), Phase::Paused);
        assert_eq!(verdict(Phase::Running, Some(State::Stopped)), Phase::Gone);
    }
}
