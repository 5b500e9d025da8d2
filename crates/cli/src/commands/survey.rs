//! Lists, as tables or as JSON.

use anyhow::Result;
use ramet_manager::{Check, Ramet, SnapshotInfo, VmInfo};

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
    let header = "NAME\tSTATE\tFROM\tVCPUS\tMEMORY\tPRIVATE\tCPU TIME\tTHROTTLED";
    format.print(&ramet.list()?, header, |vm: &VmInfo| {
        let from = vm.snapshot.as_ref().map(ToString::to_string).or(vm.image.clone());
        let usage = vm.usage.as_ref().map_or("-\t-\t-".into(), |usage| {
            let throttled =
                if vm.uncapped.is_some() { "uncapped".into() } else { micros(usage.throttled_us) };
            format!("{}\t{}\t{throttled}", size(usage.private_bytes), micros(usage.cpu_us))
        });
        let (from, memory) = (from.unwrap_or("bare".into()), size(vm.memory_bytes));
        format!("{}\t{}\t{from}\t{}\t{memory}\t{usage}", vm.name, vm.state, vm.cpus)
    })
}

pub fn snapshots(ramet: &Ramet, format: Format) -> Result<()> {
    let header = "NAME\tPARENT\tVCPUS\tMEMORY\tSTORED\tCREATED";
    format.print(&ramet.snapshots()?, header, |snapshot: &SnapshotInfo| {
        let SnapshotInfo { name, parent, cpus, created, .. } = snapshot;
        let parent = parent.as_ref().map_or("-", |parent| parent.as_str());
        let (memory, stored) = (size(snapshot.memory_bytes), size(snapshot.stored_bytes));
        format!("{name}\t{parent}\t{cpus}\t{memory}\t{stored}\t{created}")
    })
}

pub fn doctor(ramet: &Ramet, format: Format) -> Result<()> {
    let header = format!("ON THE {} HOST\tOK\tDETAIL", ramet.config().host).to_uppercase();
    format.print(&ramet.doctor()?, &header, |Check { name, ok, detail, .. }| {
        format!("{name}\t{}\t{detail}", if *ok { "yes" } else { "NO" })
    })
}
