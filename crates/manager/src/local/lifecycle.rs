//! Pausing, stopping, removing and reaching VMs that exist.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_vmm::api::Request;
use ramet_vmm::machine::Stop;

use super::cgroup::Leaf;
use super::launch::Stopwatch;
use super::vm::{LOG, PATIENCE, Process, Seen, Vm, Vmm, open_folder};
use super::{Local, child};
use crate::error::{Context, found};
use crate::host::Target;
use crate::state::Action;
use crate::{Error, ErrorKind, Name, Result, State, VmInfo};

impl Local {
    /// The record says paused for longer than the VM is, at both ends, and either can be asked again.
    pub fn pause(&self, name: Name) -> Result<()> {
        let mut vm = self.lock(&name)?;
        vm.permit(Action::Capture)?;
        vm.enter(State::Paused)?;
        vm.vmm().ask(&Request::Pause, PATIENCE)
    }

    pub fn resume(&self, name: Name) -> Result<VmInfo> {
        let (watch, mut vm) = (Stopwatch::start(), self.lock(&name)?);
        vm.permit(Action::Resume)?;
        if vm.record.state == State::Hibernated {
            return self.wake(vm, watch);
        }
        vm.vmm().ask::<()>(&Request::Resume, PATIENCE)?;
        vm.enter(State::Running)?;
        vm.info()
    }

    /// Returns whether the guest shut down by itself.
    pub fn stop(&self, name: Name, patience: Duration) -> Result<bool> {
        let mut vm = self.lock(&name)?;
        vm.permit(Action::Stop)?;
        if vm.record.state == State::Stopped {
            return Ok(true);
        }
        let polite = shut_down(&vm, patience)?;
        let reason = if polite { "it was asked to stop" } else { "it was stopped by force" };
        vm.settle(State::Stopped, Some(reason.into()))?;
        Ok(polite || vm.record.spec.linux.is_none())
    }

    pub fn remove(&self, name: Name, force: bool) -> Result<()> {
        self.shortcuts.forget(&name);
        if force {
            let folder = open_folder(&self.config.home, &name)?;
            // The holder of the lock may be waiting for the guest.
            if !folder.try_lock().cannot("lock a VM")? {
                Vmm(&folder).kill()?;
            }
        }
        let mut vm = match self.lock(&name) {
            Err(gone) if force && gone.kind() == ErrorKind::NotFound => return Ok(()),
            other => other?,
        };
        if vm.record.state.is_live() && !force {
            let advice = "stop it first, or pass -f";
            return Err(Error::new(
                ErrorKind::WrongState,
                format_args!("VM {name} is {}; {advice}", vm.record.state),
            ));
        }
        // A full disk must not stop a removal.
        _ = vm.enter(State::Removing);
        vm.vmm().dismiss()?;
        vm.destroy()
    }

    /// Removes a throwaway VM, and returns why it had stopped, if it had.
    pub fn discard(&self, name: Name) -> Result<Option<Stop>> {
        self.shortcuts.forget(&name);
        let Some(mut vm) = Vm::lock_as_is(&self.config.home, &name)? else { return Ok(None) };
        let stop = vm.vmm().last_words();
        if !self.config.may_fork {
            vm.vmm().dismiss()?;
            return vm.destroy().map(|()| stop);
        }
        // The kernel takes milliseconds to tear a VM down, and the user need not wait for that. It
        // starts when the caller drops the lifeline, and so takes no CPU time from these steps.
        let process = vm.vmm().process()?;
        vm.remove_folder()?;
        let tidy = || {
            process.iter().for_each(Process::see_out);
            vm.record.cgroup.iter().try_for_each(Leaf::remove)
        };
        let keep = process.as_ref().map(AsRawFd::as_raw_fd);
        #[expect(unsafe_code, reason = "forks the janitor")]
        // SAFETY: waiting, and removing a cgroup, take no lock.
        unsafe { child::janitor(keep, || _ = tidy()) }.or_else(|_| tidy())?;
        Ok(stop)
    }

    pub fn connect(&self, name: Name, target: Target) -> Result<UnixStream> {
        let vm = Seen::look(&self.config.home, &name)?;
        match target {
            Target::Lifetime => vm.vmm().watch(),
            Target::Console => {
                vm.permit(Action::Capture).and_then(|()| vm.vmm().dial(&Request::Console))
            }
            Target::Agent if vm.record.spec.linux.is_none() => Err(Error::invalid(format_args!(
                "VM {name} is bare, and has no agent; use `ramet console`"
            ))),
            Target::Agent => {
                vm.permit(Action::Connect).and_then(|()| vm.vmm().dial(&Request::Agent))
            }
        }
    }

    pub fn logs(&self, name: Name, output: &mut dyn Write) -> Result<()> {
        let vm = Seen::look(&self.config.home, &name)?;
        let mut copy = || {
            found(vm.folder.read_only(LOG))?
                .map_or(Ok(0), |mut log| std::io::copy(&mut log, output))
        };
        copy().cannot(format_args!("copy the log of {name}")).map(drop)
    }
}

/// Asks a Linux guest to power off, and returns whether it did in time.
pub fn shut_down(vm: &Vm, patience: Duration) -> Result<bool> {
    let Some(process) = vm.vmm().process()? else { return Ok(false) };
    let asked =
        vm.permit(Action::Capture).and_then(|()| vm.vmm().ask::<()>(&Request::Shutdown, patience));
    Ok(asked.is_ok()
        && process.ends_within(patience)
        && vm.vmm().last_words() == Some(Stop::PowerOff))
}
