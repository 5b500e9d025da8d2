//! Start-up: takes charge of the sandboxes that an earlier server left, under this server's grants.
//!
//! What goes wrong with one sandbox is logged, and stops neither the others nor the server.

use ramet_manager::{Ramet, State};
use serde_json::json;

use super::registry::{Sandboxes, log_failure};
use super::status::Status;
use super::timeouts::schedule_retry;
use crate::error::Result;
use crate::record::{Keep, Record, manager_name};
use crate::sandbox::{Locked, Sandbox};
use crate::settings::Settings;
use crate::store::Store;

impl Sandboxes {
    pub fn open(ramet: Ramet, settings: Settings, store: Store) -> Result<Self> {
        let mut sandboxes = Self::new(ramet, settings, store)?;
        sandboxes.recover_vms();
        let mut loaded = sandboxes.folder.load()?;
        if !loaded.damaged.is_empty() {
            sandboxes.kept_pins = sandboxes.templates.pins.all();
        }
        for id in loaded.damaged {
            // No client can reach it, and its deadline and its grants are not known.
            _ = sandboxes.ramet.pause(&manager_name(&id)?);
        }
        // If memory runs out, it is the newest that are paused.
        loaded.records.sort_by_key(|record| record.started);
        for record in loaded.records {
            let sandbox = Sandbox::new(record)?;
            sandboxes.publish(&sandbox);
            if let Err(error) = sandboxes.adopt(&sandbox.lock())
                && sandboxes.get(&sandbox.id).is_ok()
            {
                log_failure(&sandbox, &error);
            }
        }
        Ok(sandboxes)
    }

    fn recover_vms(&self) {
        match self.ramet.gc(false) {
            Ok(findings) => {
                for finding in findings {
                    tracing::info!(event = "recover", finding);
                }
            }
            Err(error) => tracing::error!(event = "error", %error),
        }
    }

    fn adopt(&self, sandbox: &Locked) -> Result<()> {
        self.update_for_this_server(sandbox);
        let (vm, _) = self.refresh(sandbox)?;
        let outcome = match vm.state {
            State::Running if self.claimed_memory() > self.settings.max_memory => {
                self.save_and_stop(sandbox, Keep::Everything)
            }
            State::Running if !self.has_current_grants(&sandbox.record(), &vm) => self
                .wake(sandbox, &vm, Keep::Everything)
                .map(|vm| self.report_start("network", sandbox, &vm)),
            State::Hibernated | State::Stopped => self.apply_grants(sandbox, &vm),
            State::Paused => {
                schedule_retry(sandbox);
                Ok(())
            }
            State::Damaged => {
                tracing::warn!(event = "damaged", sandbox = sandbox.id, error = vm.reason);
                Ok(())
            }
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            log_failure(sandbox, &error);
            self.hold_in_memory(sandbox);
        }
        let state = json!(Status::expected_of(&sandbox.record()));
        tracing::info!(event = "adopt", sandbox = sandbox.id, state.json = %state);
        Ok(())
    }

    /// Pins its templates, and narrows its network to what this server offers.
    fn update_for_this_server(&self, sandbox: &Locked) {
        let stored = sandbox.record();
        let mut spec = stored.spec.clone();
        for template in [&mut spec.created_from, &mut spec.template] {
            // If it is gone, only a rewind needs it, and that will say so.
            if let Ok(pin) = self.templates.pins.pin(&template.snapshot) {
                template.snapshot = pin;
            }
        }
        let offer = self.network_offer();
        spec.policy = spec.policy.and_then(|held| offer.narrow(held));
        spec.network.drop_rules_outside(offer);

        let is_changed = spec.policy != stored.spec.policy
            || spec.created_from != stored.spec.created_from
            || spec.template != stored.spec.template;
        let change = |record: &mut Record| record.spec = spec;
        if is_changed {
            self.note(sandbox, change);
        } else {
            sandbox.edit(change);
        }
    }
}
