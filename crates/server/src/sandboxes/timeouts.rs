//! What the server does unasked: keeps deadlines, and frees the snapshots that nothing uses.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ramet_manager::{State, VmInfo};

use super::registry::{Sandboxes, log_failure};
use super::status::Status;
use crate::error::{Error, Result};
use crate::record::{Keep, deadline};
use crate::sandbox::{Locked, Retry, Sandbox};
use crate::sync::lock;

const TICK: Duration = Duration::from_millis(200);
/// The wait before another try doubles with each failure, up to this. A try may let the guest run,
/// and so a guest that always refuses to freeze gets next to no CPU time out of it.
const MAX_RETRY_SECONDS: u32 = 3600;

impl Sandboxes {
    pub async fn enforce_timeouts(self: Arc<Self>) {
        loop {
            for sandbox in self.all().into_iter().filter(|sandbox| is_due(sandbox)) {
                let sandboxes = self.clone();
                tokio::task::spawn_blocking(move || sandboxes.handle_due(&sandbox));
            }
            if self.templates.pins.any_unused() {
                let sandboxes = self.clone();
                tokio::task::spawn_blocking(move || sandboxes.templates.pins.remove_unused());
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// For a sandbox that may not run on, and could not be saved. It keeps its memory and stops
    /// using CPU time, clients see it as paused, and the server tries again later.
    pub(super) fn hold_in_memory(&self, sandbox: &Locked) {
        if let Err(error) = self.ramet.pause(&sandbox.vm) {
            log_failure(sandbox, &error.into());
        }
        _ = self.refresh(sandbox);
        schedule_retry(sandbox);
    }

    fn handle_due(&self, sandbox: &Sandbox) {
        // Whoever holds the lock may be moving the deadline. The next tick will see.
        let Some(sandbox) = self.try_lock(sandbox).filter(|sandbox| is_due(sandbox)) else {
            return;
        };
        if let Err(error) = self.expire(&sandbox)
            && self.get(&sandbox.id).is_ok()
        {
            log_failure(&sandbox, &error);
            schedule_retry(&sandbox);
        }
    }

    fn expire(&self, sandbox: &Locked) -> Result<()> {
        let (vm, status) = self.refresh(sandbox)?;
        let record = sandbox.record();
        let has_expired = record.expiry().is_some_and(is_past);
        let outcome = match (status, record.spec.pause_on_timeout) {
            (Status::Running, Some(keep)) if has_expired => self.save_and_stop(sandbox, keep),
            _ if has_expired => return self.remove(sandbox, "it timed out"),
            _ if vm.state == State::Paused => self.retry_pause(sandbox, &vm),
            // Start-up could neither narrow its grants nor stop it.
            (Status::Running, _) if !self.has_current_grants(&record, &vm) => {
                self.wake(sandbox, &vm, Keep::Everything).map(drop)
            }
            _ => Ok(()),
        };
        match outcome {
            Ok(()) => *lock(&sandbox.retry) = None,
            Err(error) => {
                log_failure(sandbox, &error);
                self.hold_in_memory(sandbox);
            }
        }
        Ok(())
    }

    fn retry_pause(&self, sandbox: &Locked, vm: &VmInfo) -> Result<()> {
        // A capture passes through a scratch file. One that cannot fit would stall other sandboxes.
        let needed = 2 * vm.usage.as_ref().map_or(0, |usage| usage.private_bytes);
        if self.ramet.free_disk_bytes()? < needed {
            return Err(Error::failed("the host's disk has no room for its memory yet"));
        }
        let record = sandbox.record();
        if !self.has_current_grants(&record, vm) {
            // It may not run even to shut down.
            return self.save_and_stop(sandbox, Keep::Everything);
        }
        let keep = record.spec.pause_on_timeout.unwrap_or(Keep::Everything);
        if vm.waiting.is_some() {
            // Letting it run would not help while its disk waits.
            return self.save_and_stop(sandbox, keep);
        }
        self.save_and_stop(sandbox, keep).or_else(|_| {
            // A guest that did not freeze as it was paused can only do so while it runs.
            self.ramet.resume(&sandbox.vm)?;
            self.save_and_stop(sandbox, keep)
        })
    }
}

pub(super) fn schedule_retry(sandbox: &Sandbox) {
    let mut retry = lock(&sandbox.retry);
    let failures = retry.map_or(1, |retry| retry.failures + 1);
    let seconds = 2u32.saturating_pow(failures).min(MAX_RETRY_SECONDS);
    *retry = Some(Retry { at: deadline(Some(seconds)), failures });
}

fn is_due(sandbox: &Sandbox) -> bool {
    let retry_at = lock(&sandbox.retry).map(|retry| retry.at);
    retry_at.or_else(|| sandbox.record().expiry()).is_some_and(is_past)
}

fn is_past(time: Timestamp) -> bool {
    time <= Timestamp::now()
}
