//! The calls that act on VMs and snapshots.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use ramet_emulator::Emulator;
use ramet_protocol::service::{Exec, Outcome, Service, TerminalSize};
use ramet_protocol::wire;

use crate::error::Context;
use crate::host::{Host, Remote, Target};
use crate::local::{FirstRequest, Local};
use crate::{
    Check, Clones, Config, EmulatorStatus, Error, HostKind, Name, Process, Progress,
    RestoreOptions, Result, Run, Session, SnapshotInfo, Throwaway, VmInfo,
};

/// One home folder, on one host. It is cheap to clone, and can be shared between threads.
/// Any number of processes may use the same home folder at once.
#[derive(Clone, Debug)]
pub struct Ramet(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    config: Config,
    progress: Progress,
    host: Host,
}

impl Ramet {
    /// Makes the home folder if need be.
    pub fn open(config: Config) -> Result<Self> {
        Self::with_progress(config, Progress::default())
    }

    /// Like [`Self::open`], for a caller that shows long steps.
    pub fn with_progress(config: Config, progress: Progress) -> Result<Self> {
        crate::local::make_private_folder(&config.home)?;
        let host = match config.host {
            HostKind::Native => Host::Native(Box::new(Local::new(config.clone()))),
            HostKind::Emulated => {
                Host::Emulated(Box::new(Remote::new(config.clone(), progress.clone())))
            }
        };
        Ok(Self(Arc::new(Inner { config, progress, host })))
    }

    /// What it was opened with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// What it was opened with.
    pub fn progress(&self) -> &Progress {
        &self.0.progress
    }

    pub(crate) fn host(&self) -> &Host {
        &self.0.host
    }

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

    /// Runs a command in a Linux guest.
    pub fn exec(&self, vm: &Name, command: Exec) -> Result<Process> {
        let timeout = command.timeout;
        Ok(Process::new(self.request(vm, &Service::Exec(Box::new(command)))?, timeout))
    }

    /// Sends a signal to a command's process group.
    pub fn signal(&self, vm: &Name, pid: u32, signal: i32) -> Result<()> {
        self.ask(vm, &Service::Signal { pid, signal }).map(drop)
    }

    /// Resizes a command's terminal.
    pub fn resize(&self, vm: &Name, pid: u32, size: TerminalSize) -> Result<()> {
        self.ask(vm, &Service::Resize { pid, size }).map(drop)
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
        self.wire_up_again(self.host().resume(vm.clone())?)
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

    /// Snapshots a VM, which keeps running. Once this returns, the snapshot lasts through a power cut.
    pub fn save(&self, vm: &Name, snapshot: &Name, replace: bool) -> Result<SnapshotInfo> {
        let _step = self.progress().step("saving the snapshot");
        self.host().save(vm.clone(), snapshot.clone(), replace)
    }

    /// All snapshots, by name.
    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.host().list_snapshots()
    }

    /// One snapshot.
    pub fn inspect_snapshot(&self, snapshot: &Name) -> Result<SnapshotInfo> {
        self.host().inspect_snapshot(snapshot.clone())
    }

    /// Checks every page of a snapshot against its checksum.
    pub fn verify_snapshot(&self, snapshot: &Name) -> Result<()> {
        let _step = self.progress().step("checking every page");
        self.host().verify_snapshot(snapshot.clone())
    }

    /// Its clones and its children are not harmed.
    pub fn remove_snapshot(&self, snapshot: &Name) -> Result<()> {
        self.host().remove_snapshot(snapshot.clone())
    }

    /// Writes a snapshot as one compressed archive, which needs no other.
    pub fn export(&self, snapshot: &Name, output: &mut dyn Write) -> Result<()> {
        let _step = self.progress().step("exporting");
        self.host().export(snapshot.clone(), output)
    }

    /// Reads an archive, and checks every page of it.
    pub fn import(
        &self,
        snapshot: &Name,
        replace: bool,
        input: &mut dyn Read,
    ) -> Result<SnapshotInfo> {
        let _step = self.progress().step("importing");
        self.host().import(snapshot.clone(), replace, input)
    }

    /// Puts right what killed commands left behind, and returns a line for each thing.
    pub fn gc(&self, dry_run: bool) -> Result<Vec<String>> {
        self.host().gc(dry_run)
    }

    /// What the host can do, and the fix for what it cannot.
    pub fn doctor(&self) -> Result<Vec<Check>> {
        let tool = |name: &str, program: &str, package: &str| {
            let found = which::which(program).or_else(|_| which::which(format!("/sbin/{program}")));
            let fix = |_| format!("{program} is missing; install {package}");
            Check::new(name, found.map(|path| path.display().to_string()).map_err(fix))
        };
        let mut checks = self.host().doctor()?;
        checks.push(tool("disks", "mke2fs", "e2fsprogs"));
        if !crate::has_hardware_virtualization() {
            checks.push(tool("emulation", "qemu-system-x86_64", "qemu-system-x86"));
        }
        Ok(checks)
    }

    /// The emulated host, if it is running.
    pub fn emulator_status(&self) -> Result<Option<EmulatorStatus>> {
        Emulator::status_in(&Remote::folder(self.config())).map_err(Error::failed)
    }

    /// Ends the emulated host, and stops the VMs in it. Returns whether it was running.
    pub fn stop_emulator(&self) -> Result<bool> {
        Emulator::stop_in(&Remote::folder(self.config())).map_err(Error::failed)
    }

    /// Runs a command in the emulated host itself, where BusyBox and `ramet` are.
    pub fn exec_in_emulator(&self, command: Exec) -> Result<Process> {
        let (timeout, remote) =
            (command.timeout, Remote::new(self.config().clone(), self.progress().clone()));
        Ok(Process::new(remote.connect(&Service::Exec(Box::new(command)))?, timeout))
    }

    /// A raw stream to the agent that has carried `service`, for callers that bring their own I/O.
    /// What comes back is the guest's word: bound its size, and the wait for it.
    pub fn request(&self, vm: &Name, service: &Service) -> Result<UnixStream> {
        let stream = self.host().connect(vm.clone(), Target::Agent)?;
        let wait = |patience| stream.set_write_timeout(patience);
        let sent =
            wait(Some(crate::process::AGENT_PATIENCE)).and_then(|()| wire::send(&stream, service));
        sent.and_then(|()| wait(None)).cannot(format_args!("reach the agent of {vm}"))?;
        Ok(stream)
    }

    /// For services whose first answer is an [`Outcome`].
    pub(crate) fn ask(&self, vm: &Name, service: &Service) -> Result<UnixStream> {
        let stream = self.request(vm, service)?;
        let wait = |patience| stream.set_read_timeout(patience);
        let outcome = wait(Some(crate::process::AGENT_PATIENCE))
            .and_then(|()| wire::receive::<Outcome>(&stream));
        let outcome = outcome.and_then(|outcome| wait(None).map(|()| outcome));
        outcome
            .cannot(format_args!("hear from the agent of {vm}"))?
            .map_err(|why| Error::failed(ramet_protocol::printable(&why)))?;
        Ok(stream)
    }
}
