//! A snapshot that this host can restore, and how it will.

use ramet_core::{Error, Name, Result, Setting};
use ramet_memory::{Layout, RestoreMode};
use ramet_protocol::ipc::Fd;
use ramet_store::{DiskReads, Folder, Snapshot};
use ramet_vmm::api::Start;
use ramet_vmm::machine::Peripherals;

use crate::info::RestoreInfo;
use crate::launch::layer_files;
use crate::node::Node;
use crate::options::RestoreOptions;
use crate::record::{Ancestor, Record};
use crate::state::Lifetime;

/// Only a snapshot that will be restored again is worth learning a hint for.
#[derive(Clone, Copy, PartialEq)]
pub enum Hints {
    Use,
    Skip,
}

pub struct RestorePlan {
    pub snapshot: Snapshot,
    /// What the snapshot is to the VMs that come from it.
    pub ancestor: Ancestor,
    pub layout: Layout,
    pub info: RestoreInfo,
    pub options: RestoreOptions,
}

impl RestorePlan {
    /// Makes every check that needs no VM. `name` is that of the nearest published snapshot.
    pub fn new(
        node: &Node,
        snapshot: Snapshot,
        name: Option<Name>,
        options: RestoreOptions,
    ) -> Result<Self> {
        let manifest = &snapshot.manifest;
        snapshot.check_runs_on(&node.kvm()?.cpu)?;
        options.check_mode()?;
        let captured = &manifest.spec.layout;
        let layout = captured.grown_to(options.memory.unwrap_or(captured.bytes()));
        let layout = layout.map_err(Error::invalid)?;

        let fallback = match options.mode {
            RestoreMode::Mmap => why_not_mappable(&snapshot),
            RestoreMode::Copy => None,
            RestoreMode::OnDemand => {
                ramet_memory::check_userfaultfd().map_err(Error::invalid)?;
                None
            }
        };
        if let Some(reason) = fallback.as_ref().filter(|_| options.strict) {
            let rule = format_args!("needs memory that can be mapped, but {reason}");
            return Err(Error::bad_setting(Setting::Strict, rule));
        }
        let info = RestoreInfo {
            requested: options.mode,
            mode: if fallback.is_some() { RestoreMode::Copy } else { options.mode },
            fallback,
            // On KVM a page walk that finds no memory slot cannot be retried.
            registration: "eager".into(),
            rewound: false,
        };
        let ancestor = Ancestor { id: manifest.id, name };
        Ok(Self { snapshot, ancestor, layout, info, options })
    }

    /// What a VMM needs to restore the VM with this record.
    pub fn start(&self, record: &Record, hints: Hints) -> Result<Start> {
        let Snapshot { manifest, state, .. } = &self.snapshot;
        let mode = self.info.mode;
        let (hint, disk_reads) = match hints {
            Hints::Use => (
                self.snapshot.hint_file(mode, record.grants.network.is_some()),
                DiskReads::open(&self.snapshot.folder),
            ),
            Hints::Skip => (None, None),
        };
        Ok(Start::Restore {
            id: manifest.id.0,
            state: state.clone(),
            layers: layer_files(self.snapshot.ram_files(mode)?),
            captured_pages: manifest.spec.layout.pages(),
            mode,
            prefault: self.options.prefault,
            hint: hint.map(Fd::new),
            disk_reads: disk_reads.map(|list| Fd::new(list.0)),
        })
    }

    /// The record of a new clone.
    pub fn new_record(&self, node: &Node, lifetime: Lifetime) -> Result<Record> {
        let manifest = &self.snapshot.manifest;
        let mut record = Record::new(manifest.spec.clone(), manifest.platform.clone(), lifetime);
        node.grant(&mut record, self.options.grants.clone())?;
        self.apply_to(&mut record);
        Ok(record)
    }

    /// Makes a record say that its VM is a clone of the snapshot.
    pub fn apply_to(&self, record: &mut Record) {
        self.apply_contents_to(record);
        record.cloned_from = Some(self.ancestor.id);
        record.hibernated_disk_bytes = 0;
    }

    /// Makes a record say that its VM has the snapshot's memory and disk, and no more.
    pub fn apply_contents_to(&self, record: &mut Record) {
        let manifest = &self.snapshot.manifest;
        record.spec = manifest.spec.clone();
        record.spec.layout = self.layout.clone();
        record.platform = manifest.platform.clone();
        record.disk = manifest.pages.disk.clone();
        record.restored_from = Some(self.ancestor.clone());
        record.parent = Some((self.ancestor.clone(), manifest.pages.clone()));
        record.restore = Some(self.info.clone());
    }

    /// Gives a VM's folder its own links to the layers, so that they outlast the snapshot.
    pub fn link_layers_into(&self, folder: &Folder) -> Result<()> {
        Ok(folder.link_layers(&self.snapshot.folder, self.snapshot.manifest.pages.file_names())?)
    }
}

fn why_not_mappable(snapshot: &Snapshot) -> Option<String> {
    let spec = &snapshot.manifest.spec;
    let ranges: Vec<_> = spec.layout.spans().iter().map(|span| span.addresses()).collect();
    let devices: &[_] = if spec.is_bare() { &[] } else { &Peripherals::ACCESS };
    let reason = ramet_memory::check_mappable(&spec.layout, &ranges, devices).err()?;
    Some(ramet_protocol::printable(&reason.to_string()))
}
