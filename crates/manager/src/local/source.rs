//! What a VM is restored from: a snapshot that has been checked, and the mode that it gets.

use ramet_memory::{Layout, RestoreMode};
use ramet_vmm::api::Start;
use ramet_vmm::machine::Peripherals;

use super::Local;
use super::store::Snapshot;
use super::vm::{Ancestor, Record, Vm};
use crate::{Error, Name, RestoreInfo, RestoreOptions, Result};

/// A snapshot that this host can restore, and how it will.
pub struct Source {
    pub snapshot: Snapshot,
    /// What it is to the VMs that come from it.
    pub ancestor: Ancestor,
    pub layout: Layout,
    pub info: RestoreInfo,
    pub options: RestoreOptions,
}

impl Source {
    /// Only a snapshot that will be restored again is `hinted`.
    pub fn start(&self, record: &Record, hinted: bool) -> Result<Start> {
        let Snapshot { manifest, state, folder, .. } = &self.snapshot;
        let layers = match self.info.mode {
            RestoreMode::Mmap => self.snapshot.mappable_ram()?,
            RestoreMode::Copy | RestoreMode::OnDemand => manifest.pages.ram.hand_over(folder)?,
        };
        let hint = || self.snapshot.hint(self.info.mode, record.grants.network.is_some());
        Ok(Start::Restore {
            id: manifest.id.0,
            state: state.clone(),
            layers,
            captured_pages: manifest.spec.layout.pages(),
            mode: self.info.mode,
            prefault: self.options.prefault,
            hint: hinted.then(hint).flatten(),
        })
    }

    pub fn stamp(&self, record: &mut Record) {
        let manifest = &self.snapshot.manifest;
        record.spec = manifest.spec.clone();
        record.spec.layout = self.layout.clone();
        record.platform = manifest.platform.clone();
        record.disk = manifest.pages.disk.clone();
        record.origin = Some(self.ancestor.clone());
        record.parent = Some((self.ancestor.clone(), manifest.pages.clone()));
        record.restore = Some(self.info.clone());
    }

    pub fn link_into(&self, vm: &Vm) -> Result<()> {
        self.snapshot.manifest.pages.link(&self.snapshot.folder, &vm.folder)
    }
}

impl Local {
    /// Makes every check that needs no VM.
    pub(super) fn source(
        &self,
        snapshot: Snapshot,
        name: Option<Name>,
        options: RestoreOptions,
    ) -> Result<Source> {
        let manifest = &snapshot.manifest;
        manifest.check_runs_on(&self.facts()?.platform)?;
        options.check_mode()?;
        let captured = &manifest.spec.layout;
        let layout = captured
            .grown_to(options.memory.unwrap_or(captured.bytes()))
            .map_err(Error::invalid)?;

        let ranges: Vec<_> = captured.spans().iter().map(|span| span.addresses()).collect();
        let devices: &[_] = if manifest.spec.linux.is_some() { &Peripherals::ACCESS } else { &[] };
        let fallback = match options.mode {
            RestoreMode::Mmap => ramet_memory::gate(captured, &ranges, devices).err(),
            RestoreMode::Copy => None,
            RestoreMode::OnDemand => {
                ramet_memory::check_userfaultfd().map(|()| None).map_err(Error::invalid)?
            }
        };
        let fallback = fallback.map(|reason| ramet_protocol::printable(&reason.to_string()));
        if let Some(reason) = fallback.as_ref().filter(|_| options.strict) {
            return Err(Error::invalid(format_args!(
                "--strict, and memory cannot be mapped: {reason}"
            )));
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
        Ok(Source { snapshot, ancestor, layout, info, options })
    }
}
