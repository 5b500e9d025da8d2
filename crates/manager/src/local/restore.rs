//! Gives a VM that exists the memory of a snapshot: one that is published, or its own.

use super::launch::Stopwatch;
use super::rewind::can_rewind;
use super::store::{Snapshot, read_manifest};
use super::vm::{OVERLAY, Record, Vm};
use super::{Local, failpoint};
use crate::error::Context;
use crate::{Error, Name, RestoreOptions, Result, State, VmInfo};

impl Local {
    pub fn restore(&self, vm: Name, name: Name, options: RestoreOptions) -> Result<VmInfo> {
        if let Some(info) = self.rewind_again(&vm, &name, &options) {
            return Ok(info);
        }
        let (watch, mut vm) = (Stopwatch::start(), self.lock(&vm)?);
        let snapshot = self.snapshot(&name)?;

        // Like its limits, the size that a VM was given stays, where the snapshot allows it.
        let kept = Some(vm.record.spec.layout.bytes()).filter(|_| {
            vm.record.origin.as_ref().is_some_and(|origin| origin.id == snapshot.manifest.id)
        });
        let sized = RestoreOptions { memory: options.memory.or(kept), ..options.clone() };
        let source = self.source(snapshot, Some(name), sized)?;
        if can_rewind(&vm, &source) {
            return self.rewind(vm, &source, options, watch);
        }
        if vm.record.throwaway {
            return Err(Error::invalid("the VM of a `run` can only go back to its own snapshot"));
        }

        let mut record = vm.record.clone();
        source.stamp(&mut record);
        self.regrant(&mut record, source.options.grants.clone())?;
        self.check_grants(&record)?;
        ramet_memory::check_address_space(&source.layout).map_err(Error::failed)?;
        source.snapshot.verify(false)?;
        let start = source.start(&record, true)?;
        source.link_into(&vm)?;
        failpoint("validated");

        vm.enter(State::Restoring)?;
        vm.sync_if_lasting([])?;
        vm.vmm().kill_and_wait()?;
        failpoint("vmm-killed");
        vm.record.cgroup.iter().try_for_each(|leaf| leaf.remove())?;
        vm.record = Record { serial: vm.record.serial, ..record };
        vm.enter(State::Restoring)?;
        let (vm, _) = self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?;
        vm.sync_if_lasting([OVERLAY.into()])?;
        vm.prune()?;
        vm.info()
    }

    /// Brings a hibernated VM back from the snapshot in its own folder.
    pub(super) fn wake(&self, mut vm: Vm, watch: Stopwatch) -> Result<VmInfo> {
        let folder = vm.folder.reopen().cannot(format_args!("open VM {}", vm.name))?;
        let state = read_manifest(&folder)?;
        let snapshot =
            Snapshot::new(folder, state.ok_or_else(|| Error::failed("its memory is gone"))?)?;
        let mode = vm.record.restore.as_ref().map(|info| info.requested).unwrap_or_default();
        let options = RestoreOptions { mode, ..Default::default() };
        let parent = snapshot.manifest.parent.clone();
        let source = self.source(snapshot, parent, options)?;
        let start = source.start(&vm.record, false)?;
        source.stamp(&mut vm.record);
        self.regrant(&mut vm.record, Default::default())?;
        vm.enter(State::Waking)?;
        let (vm, _) = self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?;
        vm.prune()?;
        vm.info()
    }
}
