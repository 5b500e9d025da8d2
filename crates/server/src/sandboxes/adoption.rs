//! Start-up: takes charge of the sandboxes that an earlier server left, under this server's grants.
//!
//! What goes wrong with one sandbox is logged, and stops neither the others nor the server.

use ramet_manager::{Ramet, State};
use serde_json::json;

use super::registry::{Sandboxes, log_failure};
use super::status::Status;
use super::timeouts::schedule_retry;
use crate::error::Result;
use crate::pins::Pins;
use crate::record::{Keep, Record, manager_name};
use crate::sandbox::{Locked, Sandbox};
use crate::settings::Settings;
use crate::store::{Durability, RecordFolder, Store};

impl Sandboxes {
    pub fn open(ramet: Ramet, settings: Settings, store: Store) -> Result<Self> {
        // Pins come first: building a template or recovering VMs may remove an outdated template.
        let pins = Pins::open(&ramet)?;
        let mut loaded = store.sandboxes.load()?;
        for record in &mut loaded.records {
            pin_templates(record, &pins, &store.sandboxes);
        }
        let mut sandboxes = Self::new(ramet, settings, store, pins)?;
        sandboxes.recover_vms();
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
        self.narrow_network(sandbox);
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

    fn narrow_network(&self, sandbox: &Locked) {
        let held = sandbox.record().spec.policy.clone();
        let offer = self.network_offer();
        let narrowed = held.clone().and_then(|held| offer.narrow(held));
        if narrowed != held {
            self.note(sandbox, |record| {
                record.spec.policy = narrowed;
                record.spec.network.drop_rules_outside(offer);
            });
        }
    }
}

/// Has `record` hold its templates' pins. A version 1 record names the snapshots themselves.
fn pin_templates(record: &mut Record, pins: &Pins, folder: &RecordFolder<Record>) {
    let mut is_renamed = false;
    for template in [&mut record.spec.created_from, &mut record.spec.template] {
        // If it is gone, only a rewind needs it, and that will say so.
        if let Ok(pin) = pins.pin(&template.snapshot) {
            is_renamed |= pin != template.snapshot;
            template.snapshot = pin;
        }
    }
    if is_renamed && let Err(error) = folder.put(record, Durability::Synced) {
        tracing::error!(event = "error", sandbox = record.id, %error);
    }
}
