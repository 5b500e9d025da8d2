//! The calls that start VMs from snapshots, and act on those that exist.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_protocol::service::{Exec, Service};
use ramet_protocol::wire;

use crate::host::Target;
use crate::local::FirstRequest;
use crate::{
    Clones, Name, Process, Ramet, RestoreOptions, Result, Run, Session, Throwaway, VmInfo,
};

impl Ramet {
    /// Starts a throwaway clone, whose command is waiting when the guest first runs. Without `stdin`,
    /// the command's input is empty. A bare guest has no commands, and ignores both.
    pub fn run(
        &self,
        snapshot: &Name,
        options: RestoreOptions,
        command: Exec,
        stdin: bool,
    ) -> Result<Run> {
        let (timeout, mut bytes) = (command.timeout, Vec::new());
        wire::encode(&Service::Exec(Box::new(command)), &mut bytes);
        let first = FirstRequest { bytes, more: stdin };
        let (info, stream, lifeline) = self.host().run(snapshot.clone(), options, first)?;
        let session = match info.image {
            Some(_) => Session::Process(Process::new(stream, timeout)),
            None => Session::Console(stream),
        };
        let vm = Throwaway::new(self, info.name.clone(), lifeline);
        Ok(Run { info: self.wire_up(info)?, vm, session })
    }

    /// Starts clones that last until they are removed: all of them, or none.
    pub fn clone_snapshot(
        &self,
        snapshot: &Name,
        clones: Clones,
        options: RestoreOptions,
    ) -> Result<Vec<VmInfo>> {
        self.wire_up_new(self.host().clone_snapshot(snapshot.clone(), clones, options)?)
    }

    /// Clones a running VM, which keeps running.
    pub fn fork(&self, vm: &Name, clones: Clones, options: RestoreOptions) -> Result<Vec<VmInfo>> {
        self.wire_up_new(self.host().fork(vm.clone(), clones, options)?)
    }

    /// Puts a VM back to a snapshot, with its name and limits and a fresh identity. A live `mmap`
    /// clone of that very snapshot is rewound, in the same process.
    pub fn restore(&self, vm: &Name, snapshot: &Name, options: RestoreOptions) -> Result<VmInfo> {
        let vm = self.host().restore(vm.clone(), snapshot.clone(), options)?;
        if vm.restore.as_ref().is_some_and(|restore| restore.rewound) {
            Ok(vm)
        } else {
            self.wire_up_again(vm)
        }
    }

    /// Joins COM1. The guest is slowed to the pace at which the socket is read.
    pub fn console(&self, vm: &Name) -> Result<UnixStream> {
        self.host().connect(vm.clone(), Target::Console)
    }

    /// Copies out what COM1 has sent, or the last MiB or two of it.
    pub fn logs(&self, vm: &Name, output: &mut dyn Write) -> Result<()> {
        self.host().logs(vm.clone(), output)
    }

    /// Stops a VM's vCPUs.
    pub fn pause(&self, vm: &Name) -> Result<()> {
        self.host().pause(vm.clone())
    }

    /// Lets a paused or hibernated VM go on.
    pub fn resume(&self, vm: &Name) -> Result<VmInfo> {
        let was_hibernated = self.inspect(vm)?.state == crate::State::Hibernated;
        let info = self.host().resume(vm.clone())?;
        if was_hibernated { self.wire_up_again(info) } else { Ok(info) }
    }

    /// Saves a VM's memory, and ends its process.
    pub fn hibernate(&self, vm: &Name) -> Result<VmInfo> {
        let _step = self.progress().step("saving memory");
        self.host().hibernate(vm.clone())
    }

    /// Asks the guest to power off, and kills it after `patience`. Returns false if it had to.
    pub fn stop(&self, vm: &Name, patience: Duration) -> Result<bool> {
        self.host().stop(vm.clone(), patience)
    }

    /// Removes a VM and its disk. One that is running or paused needs `force`.
    pub fn remove(&self, vm: &Name, force: bool) -> Result<()> {
        self.host().remove(vm.clone(), force)
    }

    /// All VMs, by name.
    pub fn list(&self) -> Result<Vec<VmInfo>> {
        self.host().list()
    }

    /// One VM.
    pub fn inspect(&self, vm: &Name) -> Result<VmInfo> {
        self.host().inspect(vm.clone())
    }
}
