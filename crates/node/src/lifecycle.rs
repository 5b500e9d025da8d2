//! Pausing, stopping, removing and reaching VMs that exist.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_core::{Advice, Context, Error, ErrorKind, Name, Result, found};
use ramet_vmm::api::Request;
use ramet_vmm::machine::Stop;

use crate::info::{Ending, VmInfo};
use crate::locked::{self, LockedVm, look};
use crate::node::{Node, check_grants};
use crate::options::{Endpoint, Grants, Operation, Removal, Teardown};
use crate::runtime::Cleanup;
use crate::state::{Action, State, Transition};
use crate::vm::{self, Vm};
use crate::vmm::REQUEST_TIMEOUT;
use crate::{boot, capture, restore};

pub fn change(node: &Node, name: &Name, operation: Operation) -> Result<VmInfo> {
    let lock = || LockedVm::lock(node, name);
    match operation {
        Operation::Pause => pause(lock()?),
        Operation::Resume => resume(lock()?),
        Operation::Hibernate => capture::hibernate(lock()?),
        Operation::Flush => capture::flush(&lock()?),
        Operation::Start { stock, grants } => boot::start(lock()?, stock, grants),
        Operation::Restore { snapshot, options } => {
            restore::restore(node, name, &snapshot, options)
        }
        Operation::SetGrants(grants) => set_grants(lock()?, grants),
        Operation::SetNetwork(network) => {
            let vm = lock()?;
            let grants = Grants { network, ..vm.record.grants.clone() };
            set_grants(vm, grants)
        }
    }
}

/// Writes `Paused` before pausing, as [`resume`] writes `Running` after resuming. After a crash the
/// record may say paused while the VM runs, and repeating either command is safe.
fn pause(mut vm: LockedVm) -> Result<VmInfo> {
    vm.permit(Action::Capture)?;
    vm.transition(Transition::Pause)?;
    vm.vmm().ask::<()>(&Request::Pause, REQUEST_TIMEOUT)?;
    vm.info()
}

fn resume(mut vm: LockedVm) -> Result<VmInfo> {
    vm.permit(Action::Resume)?;
    if vm.record.state == State::Hibernated {
        return restore::wake(vm);
    }
    vm.vmm().ask::<()>(&Request::Resume, REQUEST_TIMEOUT)?;
    vm.transition(Transition::Resume)?;
    vm.info()
}

fn set_grants(mut vm: LockedVm, grants: Grants) -> Result<VmInfo> {
    let state = vm.record.state;
    if !matches!(state, State::Hibernated | State::Stopped) {
        let why = format_args!("VM {} is {state}; hibernate it to change its grants", vm.name);
        return Err(Error::new(ErrorKind::WrongState, why));
    }
    check_grants(&vm.record, &grants)?;
    if grants.ports != vm.record.grants.ports {
        vm.record.ports.clear();
    }
    vm.record.grants = grants;
    vm.store_record()?;
    vm.sync_if_lasting([])?;
    vm.info()
}

/// Returns false if a Linux guest had to be killed.
pub fn stop(node: &Node, name: &Name, timeout: Duration) -> Result<bool> {
    let mut vm = LockedVm::lock(node, name)?;
    vm.permit(Action::Stop)?;
    if vm.record.state == State::Stopped {
        return Ok(true);
    }
    let powered_off = shut_down(&vm, timeout)?;
    let reason = if powered_off { "it was asked to stop" } else { "it was stopped by force" };
    vm.end_vmm(Transition::Stopped, Some(reason.into()))?;
    Ok(powered_off || vm.record.spec.is_bare())
}

/// Asks a Linux guest to power off, and returns whether it did in time.
pub fn shut_down(vm: &Vm, timeout: Duration) -> Result<bool> {
    let Some(process) = vm.vmm().process()? else { return Ok(false) };
    let asked =
        vm.permit(Action::Capture).and_then(|()| vm.vmm().ask::<()>(&Request::Shutdown, timeout));
    Ok(asked.is_ok()
        && process.ends_within(timeout)
        && vm.vmm().stop_reason() == Some(Stop::PowerOff))
}

pub fn remove(node: &Node, name: &Name, removal: Removal) -> Result<()> {
    node.rewinds.take(name);
    if removal == Removal::Forced {
        return remove_by_force(node, name);
    }
    let vm = LockedVm::lock(node, name)?;
    if vm.record.state.is_live() {
        let why = format_args!("VM {name} is {}", vm.record.state);
        return Err(Error::new(ErrorKind::WrongState, why).advise(Advice::StopOrForce));
    }
    remove_locked(vm)
}

fn remove_locked(mut vm: LockedVm) -> Result<()> {
    // A full disk must not stop a removal.
    _ = vm.transition(Transition::BeginRemoving);
    vm.remove()
}

/// Works whatever the state of the VM's files, and needs no recovery to succeed first.
fn remove_by_force(node: &Node, name: &Name) -> Result<()> {
    let action = || format!("remove VM {name}");
    let path = vm::folder_path(&node.home, name);
    if found(path.symlink_metadata()).cannot(action())?.is_some_and(|entry| !entry.is_dir()) {
        return std::fs::remove_file(path).cannot(action());
    }
    let folder = vm::open_folder(&node.home, name)?;
    if !folder.try_lock().cannot(action())? {
        // The holder of the lock may be waiting for the guest.
        vm::any_vmm(&folder).kill()?;
        if !folder.lock().cannot(action())? {
            return Ok(());
        }
    }
    match Vm::peek(&node.home, name) {
        Ok(vm) => remove_locked(LockedVm::adopt(node, Vm { folder, ..vm })),
        Err(_) => {
            let vmm = vm::any_vmm(&folder);
            vmm.ask_to_end()?;
            vmm.kill_and_wait()?;
            // Which cgroup was its own is not known. `gc` finds it.
            locked::remove_folder(node, &folder)
        }
    }
}

/// Removes a throwaway VM.
pub fn discard(node: &Node, name: &Name, teardown: Teardown) -> Result<Ending> {
    node.rewinds.take(name);
    let mut vm = match LockedVm::lock_as_is(node, name) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Ending::default()),
        other => other?,
    };
    let mut ending = Ending { stop: vm.vmm().stop_reason(), log: vm.process_log_tail() };
    if matches!(ending.stop, Some(Stop::Reset)) && !vm.record.spec.is_bare() {
        ending.log = format!("{}\n{}", vm.console_tail(), ending.log).trim().into();
    }
    if teardown == Teardown::Wait {
        vm.remove()?;
        return Ok(ending);
    }
    // The teardown starts when the caller drops the lifeline, so it takes no CPU from these steps.
    let cleanup = Cleanup { vmm: vm.vmm().process()?, cgroup: vm.record.cgroup.clone().ok() };
    vm.remove_folder()?;
    if node.runtime.start_cleanup(cleanup.clone()).is_err() {
        cleanup.run()?;
    }
    Ok(ending)
}

pub fn connect(node: &Node, name: &Name, endpoint: Endpoint) -> Result<UnixStream> {
    let vm = look(node, name)?;
    let (action, request) = match endpoint {
        Endpoint::Console => (Action::Capture, Request::Console),
        Endpoint::Agent if vm.record.spec.is_bare() => {
            let why = format_args!("VM {name} is bare, and has no agent");
            return Err(Error::invalid(why).advise(Advice::UseConsole));
        }
        Endpoint::Agent => (Action::Connect, Request::Agent),
    };
    vm.permit(action)?;
    vm.vmm().dial(&request)
}
