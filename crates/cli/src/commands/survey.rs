//! Lists, as tables or as JSON.

use anyhow::Result;
use ramet_manager::{Ramet, SnapshotInfo, State, VmInfo};

use crate::output::{self, micros, size};

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn print<T: serde::Serialize>(
        self,
        items: &[T],
        header: &str,
        row: fn(&T) -> String,
    ) -> Result<()> {
        if self.json { output::json(&items) } else { output::table(header, items.iter().map(row)) }
    }
}

pub fn vms(ramet: &Ramet, format: Format) -> Result<()> {
    let header = "NAME\tSTATE\tFROM\tVCPUS\tMEMORY\tPRIVATE\tCPU TIME\tTHROTTLED\tNOTE";
    format.print(&ramet.list()?, header, |vm: &VmInfo| {
        if vm.state == State::Damaged && vm.cpus == 0 {
            return format!("{}\t{}\t-\t-\t-\t-\t-\t-\t{}", vm.name, vm.state, note_on(vm));
        }
        let from = vm.snapshot.as_ref().map(ToString::to_string).or(vm.image.clone());
        let usage = vm.usage.as_ref().map_or("-\t-\t-".into(), |usage| {
            let throttled =
                if vm.uncapped.is_some() { "uncapped".into() } else { micros(usage.throttled_us) };
            format!("{}\t{}\t{throttled}", size(usage.private_bytes), micros(usage.cpu_us))
        });
        let from = from.unwrap_or("bare".into());
        let memory = size(vm.memory_bytes);
        format!(
            "{}\t{}\t{from}\t{}\t{memory}\t{usage}\t{}",
            vm.name,
            vm.state,
            vm.cpus,
            note_on(vm)
        )
    })
}

/// What is wrong with a VM, if anything is.
fn note_on(vm: &VmInfo) -> String {
    let waiting = vm.waiting.as_ref().map(|why| format!("waiting: {why}"));
    waiting.or(vm.damaged.clone()).unwrap_or_default()
}

pub fn snapshots(ramet: &Ramet, format: Format) -> Result<()> {
    let header = "NAME\tPARENT\tVCPUS\tMEMORY\tSTORED\tCREATED\tNOTE";
    format.print(&ramet.snapshots()?, header, |snapshot: &SnapshotInfo| {
        let SnapshotInfo { name, parent, cpus, created, .. } = snapshot;
        let parent = parent.as_ref().map_or("-", |parent| parent.as_str());
        if let Some(cause) = &snapshot.damaged {
            return format!("{name}\t{parent}\t-\t-\t-\t-\tdamaged: {cause}");
        }
        let memory = size(snapshot.memory_bytes);
        let stored = size(snapshot.stored_bytes);
        format!("{name}\t{parent}\t{cpus}\t{memory}\t{stored}\t{created}\t")
    })
}
