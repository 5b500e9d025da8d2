//! Puts a live `mmap` clone back to its own snapshot, in the same process.
//!
//! Loops do this thousands of times, and opening and checking the store takes as long as the rewind
//! itself. So each leaves a [`Shortcut`], which holds for as long as nothing else is done.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard};

use ramet_memory::RestoreMode;
use ramet_vmm::api::Request;

use super::launch::{Stopwatch, next_generation};
use super::source::Source;
use super::store::Edition;
use super::vm::{PATIENCE, Record, Seen, Vm};
use super::{Local, failpoint};
use crate::state::Action;
use crate::{Name, RestoreOptions, Result, State, VmInfo};

/// Each holds three descriptors.
const MAX_SHORTCUTS: usize = 32;

#[derive(Debug)]
struct Shortcut {
    vm: Seen,
    record_file: File,
    connection: UnixStream,
    snapshot: Edition,
    options: RestoreOptions,
    info: VmInfo,
}

/// Those of the VMs that were rewound last.
#[derive(Debug, Default)]
pub struct Shortcuts(Mutex<VecDeque<Shortcut>>);

impl Shortcuts {
    pub fn forget(&self, vm: &Name) {
        self.take(vm);
    }

    fn take(&self, vm: &Name) -> Option<Shortcut> {
        let mut all = self.lock();
        all.iter().position(|shortcut| shortcut.vm.name == *vm).and_then(|at| all.remove(at))
    }

    fn keep(&self, shortcut: Shortcut) {
        let mut all = self.lock();
        all.push_front(shortcut);
        all.truncate(MAX_SHORTCUTS);
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Shortcut>> {
        self.0.lock().expect("no holder panics")
    }
}

/// Whether the VM's memory is mapped from this very snapshot, and nothing else is to change.
pub fn can_rewind(vm: &Vm, source: &Source) -> bool {
    let Record { origin, restore, spec, grants, .. } = &vm.record;
    vm.permit(Action::Capture).is_ok()
        && origin.as_ref().is_some_and(|origin| origin.id == source.ancestor.id)
        && restore.as_ref().is_some_and(|info| info.mode == RestoreMode::Mmap)
        && source.info.mode == RestoreMode::Mmap
        && spec.layout == source.layout
        && source.options.grants.clone().or(grants.clone()) == *grants
}

impl Local {
    /// `options` are as the caller gave them.
    pub(super) fn rewind(
        &self,
        mut vm: Vm,
        source: &Source,
        options: RestoreOptions,
        watch: Stopwatch,
    ) -> Result<VmInfo> {
        // After a capture the record must change with the VM, and a crash could part the two.
        let captured_since =
            vm.record.parent.as_ref().is_none_or(|(parent, _)| parent.id != source.ancestor.id);
        if captured_since {
            source.link_into(&vm)?;
            vm.enter(State::Restoring)?;
        }
        let connection = vm.vmm().watch()?;
        go_back(&mut vm, &connection, watch, |_| {})?;
        source.stamp(&mut vm.record);
        vm.record.restore.iter_mut().for_each(|info| info.rewound = true);
        vm.enter(State::Running)?;
        if captured_since {
            vm.prune()?;
        }
        let info = vm.info()?;
        if let (Ok(record_file), Some(snapshot)) = (vm.record_file(), source.snapshot.edition()) {
            let (vm, info) = (vm.release()?, info.clone());
            self.shortcuts.keep(Shortcut { vm, record_file, connection, snapshot, options, info });
        }
        Ok(info)
    }

    /// Does the VM's last rewind again. If that fails, the long way finds out why.
    pub(super) fn rewind_again(
        &self,
        vm: &Name,
        name: &Name,
        options: &RestoreOptions,
    ) -> Option<VmInfo> {
        let (watch, mut shortcut) = (Stopwatch::start(), self.shortcuts.take(vm)?);
        let Shortcut { vm, record_file, connection, snapshot, options: before, info } =
            &mut shortcut;
        let holds = before == options
            && vm.folder.lock().ok()?
            && vm.record.is_latest(record_file)
            && self.snapshots.edition(name).as_ref() == Some(snapshot);
        if !holds {
            return None;
        }
        // Only the generation changes, so the record is written while the VMM works.
        go_back(vm, connection, watch, |record| record.write(record_file)).ok()?.ok()?;
        vm.folder.unlock();
        info.generation_id = vm.record.generation.to_string();
        info.timings_us = vm.record.timings.iter().cloned().collect();
        let info = info.clone();
        self.shortcuts.keep(shortcut);
        Some(info)
    }
}

/// The VMM does all of it or dies, and stays armed throughout.
fn go_back<T>(
    vm: &mut Seen,
    connection: &UnixStream,
    mut watch: Stopwatch,
    meanwhile: impl FnOnce(&mut Record) -> T,
) -> Result<T> {
    watch.lap("open");
    let generation = next_generation(vm, false, false);
    let patience = generation.timeout + PATIENCE;
    vm.vmm().send(connection, &Request::Rewind(generation))?;
    let done = meanwhile(&mut vm.record);
    vm.vmm().answer::<()>(connection, patience)?;
    failpoint("rewound");
    watch.lap("rewind");
    vm.record.timings = watch.finish();
    Ok(done)
}
