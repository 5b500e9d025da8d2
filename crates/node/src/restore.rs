//! Gives a VM that exists the memory of a snapshot: one that is published, or its own.

use ramet_core::{Error, Name, Result, failpoint};
use ramet_store::{Access, Manifest};
use ramet_vmm::stopwatch::Stopwatch;

use crate::info::VmInfo;
use crate::launch::launch;
use crate::locked::LockedVm;
use crate::node::Node;
use crate::options::{Grants, RestoreOptions};
use crate::record::Record;
use crate::restore_plan::{Hints, RestorePlan};
use crate::state::{Lifetime, Transition};
use crate::{preload, rewind};

pub fn restore(node: &Node, vm: &Name, name: &Name, options: RestoreOptions) -> Result<VmInfo> {
    preload::if_due(node, name);
    if let Some(info) = rewind::repeat_last(node, vm, name, &options) {
        return Ok(info);
    }
    let watch = Stopwatch::start();
    let vm = LockedVm::lock(node, vm)?;
    let mut snapshot = node.store.snapshot(name)?;

    let mut is_own = vm.record.cloned_from == Some(snapshot.manifest.id);
    if let Some(id) = vm.record.cloned_from.filter(|_| !is_own)
        && let Some(pages) = preload::earlier_edition(&snapshot, id)
    {
        is_own = true;
        // It cannot be given a new VMM, so it goes back to the edition that it has mapped.
        if vm.record.lifetime == Lifetime::Throwaway {
            snapshot.manifest = Manifest { id, pages, ..snapshot.manifest };
        }
    }
    // Like its limits, the size that a VM was given stays when it goes back to its own snapshot.
    let memory = options.memory.or(is_own.then(|| vm.record.spec.layout.bytes()));
    let sized = RestoreOptions { memory, ..options.clone() };
    let plan = RestorePlan::new(node, snapshot, Some(name.clone()), sized)?;
    if rewind::is_possible(&vm, &plan) {
        return rewind::rewind(vm, &plan, options, watch);
    }
    if vm.record.lifetime == Lifetime::Throwaway {
        return Err(Error::invalid("the VM of a `run` can only go back to its own snapshot"));
    }
    replace_vmm(vm, &plan, watch)
}

/// Checks all that it can before it touches the old VM, so bad input leaves that running.
fn replace_vmm(mut vm: LockedVm, plan: &RestorePlan, watch: Stopwatch) -> Result<VmInfo> {
    let node = vm.node;
    let mut record = vm.record.clone();
    plan.apply_to(&mut record);
    node.grant(&mut record, plan.options.grants.clone())?;
    node.check_cpu_limits(&record)?;
    ramet_memory::check_address_space(&plan.layout).map_err(Error::failed)?;
    plan.snapshot.check_indexes()?;
    plan.snapshot.layers().files(&record.disk, Access::Read)?;
    let start = plan.start(&record, Hints::Use)?;
    plan.link_layers_into(&vm.folder)?;
    failpoint("validated");

    vm.transition(Transition::BeginRestoring)?;
    vm.sync_if_lasting([])?;
    vm.kill_vmm()?;
    vm.record = Record { serial: vm.record.serial, state: vm.record.state, ..record };
    vm.store_record()?;
    failpoint("record-replaced");
    launch(vm, start, watch)?.vm.info()
}

/// Brings a hibernated VM back from the snapshot in its own folder.
pub fn wake(mut vm: LockedVm) -> Result<VmInfo> {
    let watch = Stopwatch::start();
    let node = vm.node;
    let snapshot = node.store.snapshot_in(&vm.folder)?;
    let mode = vm.record.restore.as_ref().map(|info| info.requested).unwrap_or_default();
    let parent = snapshot.manifest.parent.clone();
    let plan =
        RestorePlan::new(node, snapshot, parent, RestoreOptions { mode, ..Default::default() })?;
    let start = plan.start(&vm.record, Hints::Skip)?;
    plan.apply_contents_to(&mut vm.record);
    node.grant(&mut vm.record, Grants::default())?;
    vm.transition(Transition::BeginWaking)?;
    launch(vm, start, watch)?.vm.info()
}
