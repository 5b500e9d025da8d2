//! Puts a live `mmap` clone back to its own snapshot, in the same process.

use std::os::unix::net::UnixStream;

use ramet_core::{Name, Result, failpoint};
use ramet_memory::RestoreMode;
use ramet_store::Edition;
use ramet_vmm::api::Request;
use ramet_vmm::stopwatch::Stopwatch;

use crate::helpers;
use crate::info::VmInfo;
use crate::launch::{Occasion, next_generation};
use crate::locked::LockedVm;
use crate::node::Node;
use crate::options::RestoreOptions;
use crate::record::Record;
use crate::record_file;
use crate::restore_plan::RestorePlan;
use crate::rewind_cache::LastRewind;
use crate::state::{Action, Transition};
use crate::vm::{RECORD, Vm};
use crate::vmm::REQUEST_TIMEOUT;

/// Whether the VM's memory is mapped from this very snapshot, and nothing else is to change.
pub fn is_possible(vm: &Vm, plan: &RestorePlan) -> bool {
    let Record { restored_from, restore, spec, grants, .. } = &vm.record;
    vm.permit(Action::Capture).is_ok()
        && restored_from.as_ref().is_some_and(|from| from.id == plan.ancestor.id)
        && restore.as_ref().is_some_and(|info| info.mode == RestoreMode::Mmap)
        && plan.info.mode == RestoreMode::Mmap
        && spec.layout == plan.layout
        && plan.options.grants.clone().or(grants.clone()) == *grants
}

/// `options` are as the caller gave them.
pub fn rewind(
    mut vm: LockedVm,
    plan: &RestorePlan,
    options: RestoreOptions,
    watch: Stopwatch,
) -> Result<VmInfo> {
    // After a capture the record must change with the VM, and a crash could part the two.
    let parent = vm.record.parent.as_ref().map(|(parent, _)| parent.id);
    let captured_since = parent != Some(plan.ancestor.id);
    if captured_since {
        plan.link_layers_into(&vm.folder)?;
        vm.transition(Transition::BeginRestoring)?;
    }
    let connection = vm.vmm().connect()?;
    ask_vmm(&mut vm, &connection, watch, |_| {})?;
    plan.apply_to(&mut vm.record);
    if let Some(info) = &mut vm.record.restore {
        info.rewound = true;
    }
    vm.transition(Transition::Rewound)?;
    if captured_since {
        vm.prune()?;
    }
    let info = vm.info()?;
    if let Ok(record_file) = vm.folder.existing(RECORD)
        && let Some(snapshot) = Edition::of(&plan.snapshot.folder)
    {
        let cache = &vm.node.rewinds;
        let vm = vm.unlock()?;
        cache.insert(LastRewind {
            vm,
            record_file,
            connection,
            snapshot,
            options,
            info: info.clone(),
        });
    }
    Ok(info)
}

/// Does the VM's last rewind again, if nothing has changed since. If that fails, the caller takes
/// the long way, and finds out why.
pub fn repeat_last(
    node: &Node,
    vm: &Name,
    name: &Name,
    options: &RestoreOptions,
) -> Option<VmInfo> {
    let watch = Stopwatch::start();
    let mut last = node.rewinds.take(vm)?;
    let still_holds = last.options == *options
        && last.vm.folder.lock().unwrap_or(false)
        && record_file::is_latest(&last.record_file, &last.vm.record)
        && node.store.snapshots.edition(name).as_ref() == Some(&last.snapshot)
        && helpers::missing(&last.vm).is_empty();
    if !still_holds {
        return None;
    }
    // Only the generation changes, so the record is written while the VMM works.
    let write = |record: &mut Record| record_file::write(&last.record_file, record);
    let Ok(Ok(())) = ask_vmm(&mut last.vm, &last.connection, watch, write) else { return None };
    last.vm.folder.unlock();
    last.info.generation_id = last.vm.record.generation.to_string();
    last.info.timings_us = last.vm.record.timings.iter().cloned().collect();
    let info = last.info.clone();
    node.rewinds.insert(last);
    Some(info)
}

/// The VMM does all of it or dies, and keeps its CPU limit throughout.
fn ask_vmm<T>(
    vm: &mut Vm,
    connection: &UnixStream,
    mut watch: Stopwatch,
    meanwhile: impl FnOnce(&mut Record) -> T,
) -> Result<T> {
    watch.lap("open");
    let generation = next_generation(vm, Occasion::Restore);
    let timeout = generation.timeout + REQUEST_TIMEOUT;
    vm.vmm().send(connection, &Request::Rewind(generation))?;
    let done = meanwhile(&mut vm.record);
    vm.vmm().receive::<()>(connection, timeout)?;
    failpoint("rewound");
    watch.lap("rewind");
    vm.record.timings = watch.finish();
    Ok(done)
}
