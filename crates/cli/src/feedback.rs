//! What commands say of the VMs that they start, and while they work.

use std::io::{self, IsTerminal};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use ramet_manager::{Progress, VmInfo};

use crate::output::{line, note};

/// Prints the names of new VMs, and what they were not granted.
pub fn started(vms: &[VmInfo]) -> Result<()> {
    if let Some(first) = vms.first() {
        warn_of_fallback(first);
    }
    for vm in vms {
        tell_picked_ports(vm);
    }
    vms.iter().try_for_each(|vm| line(&vm.name))
}

/// Prints the ports that were asked for as 0.
pub fn tell_picked_ports(vm: &VmInfo) {
    for (_, port) in
        vm.requested_ports.iter().zip(&vm.ports).filter(|(asked, _)| asked.host.port() == 0)
    {
        note(format_args!("{} leads to port {} of {}", port.host, port.guest, vm.name));
    }
}

pub fn warn_of_fallback(vm: &VmInfo) {
    if let Some(restore) = &vm.restore
        && let Some(reason) = &restore.fallback
    {
        note(format_args!("restored by {}, not {}: {reason}", restore.mode, restore.requested));
    }
}

/// A spinner, on a terminal. Its thread has ended by the time that a step has.
pub fn progress() -> Progress {
    let shown = Arc::new(Mutex::new(None::<ProgressBar>));
    let metered = shown.clone();
    Progress::new(move |step| {
        let mut shown = shown.lock().expect("no holder panics");
        if let Some(bar) = shown.take() {
            bar.disable_steady_tick();
            bar.finish_and_clear();
        }
        if let Some(step) = step.filter(|_| io::stderr().is_terminal()) {
            let style = ProgressStyle::with_template("{spinner} {msg} {elapsed:.dim}");
            let bar = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
            shown
                .insert(bar.with_message(step.to_owned()))
                .enable_steady_tick(Duration::from_millis(100));
        }
    })
    .with_meter(move |done, total| {
        let Some(bar) = &*metered.lock().expect("no holder panics") else { return };
        if bar.length().is_none() {
            let style = ProgressStyle::with_template(
                "{spinner} {msg} {bar:24} {bytes}/{total_bytes} {elapsed:.dim}",
            );
            bar.set_style(style.expect("the template is valid"));
            bar.set_length(total);
        }
        bar.set_position(done);
    })
}
