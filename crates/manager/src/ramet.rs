//! The handle that every call goes through.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ramet_core::{Error, ErrorKind, Name, Result};
use ramet_emulator::{Emulator, Status as EmulatorStatus};
use ramet_guest::KernelCache;
use ramet_net::Policy;
use ramet_node::{
    Check, CloneSource, Clones, Endpoint, FirstRequest, Grants, Host, NewVm, Operation, Removal,
    RestoreOptions, SnapshotInfo, Started, VmInfo,
};
use ramet_protocol::service::{Exec, Service, TerminalSize};
use ramet_protocol::wire;
use ramet_store::archive::{Export, Import};
use ramet_store::{BootFiles, GuestKind, IfTaken, sweep};

use crate::agent::Agent;
use crate::config::Config;
use crate::emulator_link::connector::{Connector, emulator_folder};
use crate::environment::Environment;
use crate::image::{Catalog, ImageInfo};
use crate::process::Process;
use crate::progress::Progress;
use crate::shape::{Guest, Shape};
use crate::share::Pushed;
use crate::stock_kernel::{self, KernelInfo};
use crate::throwaway::{Run, Session, Throwaway};
use crate::{copy, doctor, host_facts, kernel, share, template};

/// One home folder, on one host. It is cheap to clone, and can be shared between threads.
/// Any number of processes may use the same home folder at once.
#[derive(Clone, Debug)]
pub struct Ramet {
    env: Arc<Environment>,
}

impl Ramet {
    /// Makes the home folder if need be.
    pub fn open(config: Config) -> Result<Self> {
        Self::with_progress(config, Progress::default())
    }

    /// Like [`Self::open`], for a caller that shows long steps.
    pub fn with_progress(config: Config, progress: Progress) -> Result<Self> {
        Ok(Self { env: Arc::new(Environment::new(config, progress)?) })
    }

    /// What it was opened with.
    pub fn config(&self) -> &Config {
        &self.env.config
    }

    /// What it was opened with.
    pub fn progress(&self) -> &Progress {
        &self.env.progress
    }

    fn host(&self) -> &dyn Host {
        self.env.host.as_ref()
    }

    fn agent<'a>(&'a self, vm: &'a Name) -> Agent<'a> {
        Agent { host: self.host(), vm }
    }
}

/// # Starting VMs
impl Ramet {
    /// Boots a new VM. For Linux, this returns once commands can run.
    pub fn boot(
        &self,
        name: &Name,
        guest: &Guest,
        shape: &Shape,
        grants: Grants,
    ) -> Result<VmInfo> {
        let env = &self.env;
        shape.check()?;
        grants.cpu.policy(shape.vcpus()?)?;
        let new = match guest {
            Guest::Bare { kernel, initrd, cmdline } => {
                let boot = BootFiles {
                    kernel: kernel::store_kernel(env, kernel)?.name,
                    initrd: initrd
                        .as_ref()
                        .map(|path| kernel::store_initrd(env, path))
                        .transpose()?,
                    cmdline: cmdline.clone(),
                    stock: false,
                };
                let spec = shape.spec(&env.config, boot, GuestKind::Bare)?;
                NewVm { name: name.clone(), spec, disk: None, grants }
            }
            Guest::Linux { image, kernel } => {
                let kernel =
                    kernel.as_ref().map(|path| kernel::store_kernel(env, path)).transpose()?;
                let catalog = Catalog::of(env);
                let image = catalog.open(image)?;
                let new = template::linux_vm(env, name.clone(), &image, shape, kernel)?;
                catalog.enter(&image)?;
                NewVm { grants, ..new }
            }
        };
        let _step = self.progress().step("booting");
        self.host().boot(new)
    }

    /// The snapshot that [`Self::run`] takes for `image` in this shape. It is built on first use.
    pub fn template(&self, image: &str, shape: &Shape) -> Result<Name> {
        shape.check()?;
        template::template(&self.env, &Catalog::of(&self.env).open(image)?, shape)
    }

    /// Gives `start` what [`Self::template`] would return, without first checking a template that
    /// is likely to be there. The outer error is the image's, and the inner one is from `start`,
    /// or says that `shape` or `options` will never do.
    pub fn with_template<T>(
        &self,
        image: &str,
        shape: &Shape,
        options: &RestoreOptions,
        start: impl Fn(&Name) -> Result<T>,
    ) -> Result<Result<T>> {
        template::with_template(&self.env, image, shape, options, start)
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
        let timeout = command.timeout;
        let mut first = FirstRequest { bytes: Vec::new(), more: stdin };
        wire::encode(&Service::Exec(Box::new(command)), &mut first.bytes);
        let Started { info, first_stream, lifeline } = self.host().run(snapshot, options, first)?;
        let session = match info.image {
            Some(_) => Session::Process(Process::new(first_stream, timeout)),
            None => Session::Console(first_stream),
        };
        let vm = Throwaway::new(self.env.host.clone(), info.name.clone(), lifeline);
        Ok(Run { vm, info, session })
    }

    /// Starts clones that last until they are removed: all of them, or none.
    pub fn clone_snapshot(
        &self,
        snapshot: &Name,
        clones: Clones,
        options: RestoreOptions,
    ) -> Result<Vec<VmInfo>> {
        self.host().start_clones(CloneSource::Snapshot(snapshot.clone()), clones, options)
    }

    /// Clones a running VM, which keeps running.
    pub fn fork(&self, vm: &Name, clones: Clones, options: RestoreOptions) -> Result<Vec<VmInfo>> {
        self.host().start_clones(CloneSource::Vm(vm.clone()), clones, options)
    }
}

/// # Changing a VM's state
impl Ramet {
    /// Puts a VM back to a snapshot, with its name and limits and a fresh identity. A live `mmap`
    /// clone of that very snapshot is rewound, in the same process.
    pub fn restore(&self, vm: &Name, snapshot: &Name, options: RestoreOptions) -> Result<VmInfo> {
        self.host().change(vm, Operation::Restore { snapshot: snapshot.clone(), options })
    }

    /// Stops a VM's vCPUs.
    pub fn pause(&self, vm: &Name) -> Result<()> {
        self.host().change(vm, Operation::Pause).map(drop)
    }

    /// Has a Linux guest write out its file systems, and waits for as long as that makes progress.
    pub fn flush(&self, vm: &Name) -> Result<()> {
        self.host().change(vm, Operation::Flush).map(drop)
    }

    /// Lets a paused or hibernated VM go on.
    pub fn resume(&self, vm: &Name) -> Result<VmInfo> {
        self.host().change(vm, Operation::Resume)
    }

    /// Saves a VM's memory, and ends its process. If that fails, the VM stays as it was.
    pub fn hibernate(&self, vm: &Name) -> Result<VmInfo> {
        let _step = self.progress().step("saving memory");
        self.host().change(vm, Operation::Hibernate)
    }

    /// Asks the guest to power off, and kills it after `timeout`. Returns false if it had to.
    pub fn stop(&self, vm: &Name, timeout: Duration) -> Result<bool> {
        self.host().stop(vm, timeout)
    }

    /// Boots a stopped VM from its disk. `grants` replace those that it had.
    pub fn start(&self, vm: &Name, grants: Grants) -> Result<VmInfo> {
        let is_stock = self.inspect(vm)?.stock_kernel;
        let stock = is_stock.then(|| kernel::linux_boot_files(&self.env, None)).transpose()?;
        let _step = self.progress().step("booting");
        self.host().change(vm, Operation::Start { stock, grants })
    }

    /// Replaces all that a hibernated or stopped VM is granted once it runs again.
    pub fn set_grants(&self, vm: &Name, grants: Grants) -> Result<()> {
        self.host().change(vm, Operation::SetGrants(grants)).map(drop)
    }

    /// Replaces what a hibernated or stopped VM may reach once it runs again.
    pub fn set_network(&self, vm: &Name, policy: Option<Policy>) -> Result<()> {
        self.host().change(vm, Operation::SetNetwork(policy)).map(drop)
    }

    /// Removes a VM and its disk. One that is running, paused or unreadable needs `force`.
    pub fn remove(&self, vm: &Name, force: bool) -> Result<()> {
        self.host().remove(vm, if force { Removal::Forced } else { Removal::IfIdle })
    }
}

/// # Working in a VM
impl Ramet {
    /// Runs a command in a Linux guest.
    pub fn exec(&self, vm: &Name, command: Exec) -> Result<Process> {
        self.agent(vm).exec(command)
    }

    /// Sends a signal to a command's process group.
    pub fn signal(&self, vm: &Name, pid: u32, signal: i32) -> Result<()> {
        self.agent(vm).ask(&Service::Signal { pid, signal }).map(drop)
    }

    /// Resizes a command's terminal.
    pub fn resize(&self, vm: &Name, pid: u32, size: TerminalSize) -> Result<()> {
        self.agent(vm).ask(&Service::Resize { pid, size }).map(drop)
    }

    /// A connection to a TCP port on a guest's loopback. It needs no network.
    pub fn connect(&self, vm: &Name, port: u16) -> Result<UnixStream> {
        self.agent(vm).ask(&Service::Tcp { port })
    }

    /// A raw stream to the agent that has carried `service`, for callers that bring their own I/O.
    /// What comes back is the guest's word: bound its size, and the wait for it.
    pub fn request(&self, vm: &Name, service: &Service) -> Result<UnixStream> {
        self.agent(vm).request(service)
    }

    /// Joins COM1. The guest is slowed to the pace at which the socket is read.
    pub fn console(&self, vm: &Name) -> Result<UnixStream> {
        self.host().connect(vm, Endpoint::Console)
    }

    /// Copies out what COM1 has sent, or the last MiB or two of it, and then the logs of the VM's
    /// own processes.
    pub fn logs(&self, vm: &Name, output: &mut dyn Write) -> Result<()> {
        self.host().logs(vm, output)
    }

    /// Copies a file or a folder into a guest, placed as `cp -R` would place it. `FOLDER/.` copies
    /// only the content. Modes and links are kept, and the files belong to root.
    pub fn copy_in(&self, source: &Path, vm: &Name, destination: &Path) -> Result<()> {
        copy::path_in(self.agent(vm), source, destination)
    }

    /// Unpacks a tar stream into a folder of a guest.
    pub fn copy_tar_in(&self, tar: &mut dyn Read, vm: &Name, folder: &Path) -> Result<()> {
        copy::tar_in(self.agent(vm), tar, folder)
    }

    /// The reverse of [`Self::copy_in`]. Whatever the guest sends, nothing is written outside
    /// `destination`, and no more than the guest could hold.
    pub fn copy_out(&self, vm: &Name, source: &Path, destination: &Path) -> Result<()> {
        copy::path_out(self.agent(vm), source, destination)
    }

    /// Writes a file or a folder of a guest as a tar stream. The guest makes it, so trust it no more
    /// than the guest.
    pub fn copy_tar_out(&self, vm: &Name, source: &Path, tar: &mut dyn Write) -> Result<()> {
        copy::tar_out(self.agent(vm), source, tar)
    }
}

/// # Snapshots
impl Ramet {
    /// Snapshots a VM, which keeps running. Once this returns, the snapshot lasts through a power cut.
    pub fn save(&self, vm: &Name, snapshot: &Name, replace: bool) -> Result<SnapshotInfo> {
        let _step = self.progress().step("saving the snapshot");
        self.host().save(vm, snapshot, if_taken(replace))
    }

    /// Checks every page of a snapshot against its checksum.
    pub fn verify_snapshot(&self, snapshot: &Name) -> Result<()> {
        let _step = self.progress().step("checking every page");
        self.host().verify_snapshot(snapshot)
    }

    /// Its clones and its children are not harmed.
    pub fn remove_snapshot(&self, snapshot: &Name) -> Result<()> {
        self.host().remove_snapshot(snapshot)
    }

    /// Keeps what `snapshot` is now under a hidden name, until that is removed. The same snapshot
    /// always gets the same name, and takes no more room. `holder` is up to 33 characters long.
    pub fn pin_snapshot(&self, snapshot: &Name, holder: &Name) -> Result<Name> {
        self.host().pin_snapshot(snapshot, holder)
    }

    /// The hidden snapshots that were pinned for `holder`.
    pub fn pins(&self, holder: &Name) -> Result<Vec<Name>> {
        self.host().pins(holder)
    }

    /// Writes a snapshot as one compressed archive, which needs no other.
    pub fn export(&self, snapshot: &Name, output: &mut dyn Write) -> Result<()> {
        let _step = self.progress().step("exporting");
        self.host().export(snapshot, Export::Archive, output)
    }

    /// Reads an archive, and checks every page of it.
    pub fn import(
        &self,
        snapshot: &Name,
        replace: bool,
        input: &mut dyn Read,
    ) -> Result<SnapshotInfo> {
        let _step = self.progress().step("importing");
        self.host().import(snapshot, if_taken(replace), Import::Archive, input)
    }

    /// Stores a snapshot in a registry. Layers that the repository has already are not sent.
    pub fn push(&self, snapshot: &Name, reference: &str) -> Result<Pushed> {
        share::push(&self.env, snapshot, reference)
    }

    /// Makes a snapshot from one in a registry. Layers that an earlier pull brought are shared, not
    /// fetched.
    pub fn pull(&self, reference: &str, snapshot: &Name, replace: bool) -> Result<SnapshotInfo> {
        share::pull(&self.env, reference, snapshot, if_taken(replace))
    }
}

/// # Images
impl Ramet {
    /// Fetches what `image` names now, and builds its template in the default shape.
    pub fn pull_image(&self, image: &str) -> Result<ImageInfo> {
        Catalog::of(&self.env).info(&template::pull(&self.env, image)?)
    }

    /// Removes an image with its templates. VMs and snapshots that came from it are not harmed.
    pub fn remove_image(&self, image: &str) -> Result<()> {
        Catalog::of(&self.env).remove(image)
    }
}

/// # The guest kernel
///
/// A change of kernel affects only what boots afterwards. A snapshot has its kernel in its memory.
impl Ramet {
    /// The kernels in the cache, the newest addition first. This downloads none.
    pub fn kernels(&self) -> Result<Vec<KernelInfo>> {
        let kernels = self.with_kernels(|cache| cache.list())?;
        Ok(kernels.into_iter().map(Into::into).collect())
    }

    /// Switches to apt's kernel if that is newer, and returns whether it was.
    pub fn update_kernel(&self) -> Result<bool> {
        self.with_kernels(|cache| cache.update())
    }

    /// Switches to the kernel in a bundle, or in the `.deb` packages of one kernel.
    pub fn import_kernel(&self, files: &[PathBuf]) -> Result<()> {
        self.with_kernels(|cache| cache.import(files))
    }

    /// Writes the current kernel as a bundle.
    pub fn export_kernel(&self, output: &mut dyn Write) -> Result<()> {
        self.with_kernels(|cache| cache.export(output))
    }

    /// Switches to the cached kernel with this id or release.
    pub fn use_kernel(&self, name: &str) -> Result<()> {
        self.with_kernels(|cache| cache.select(name))
    }

    fn with_kernels<T>(
        &self,
        work: impl FnOnce(&KernelCache) -> ramet_guest::Result<T>,
    ) -> Result<T> {
        stock_kernel::with_cache(self.config(), self.progress(), work)
    }
}

/// # Looking
///
/// Lists include what is damaged, and say so.
impl Ramet {
    /// All VMs, by name.
    pub fn list(&self) -> Result<Vec<VmInfo>> {
        self.host().list()
    }

    /// One VM.
    pub fn inspect(&self, vm: &Name) -> Result<VmInfo> {
        self.host().inspect(vm)
    }

    /// All snapshots, by name.
    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.host().snapshots()
    }

    /// One snapshot.
    pub fn inspect_snapshot(&self, snapshot: &Name) -> Result<SnapshotInfo> {
        self.host().inspect_snapshot(snapshot)
    }

    /// All images, by name.
    pub fn images(&self) -> Result<Vec<ImageInfo>> {
        Catalog::of(&self.env).list()
    }
}

/// # The host
impl Ramet {
    /// Puts right what killed commands left behind, frees what nothing needs, and returns a line for
    /// each thing.
    pub fn gc(&self, dry_run: bool) -> Result<Vec<String>> {
        let mode = if dry_run { sweep::Mode::DryRun } else { sweep::Mode::Repair };
        let assets = stock_kernel::current(self.config(), self.progress());
        self.host().gc(mode, assets.as_ref().map(kernel::initrd_name))
    }

    /// What the host can do, and the fix for what it cannot. The last check runs a command in a
    /// guest, so the first call takes as long as a first [`Self::run`].
    pub fn doctor(&self) -> Result<Vec<Check>> {
        Ok(doctor::checks(&self.env, || self.run_trial()))
    }

    /// What a bug report needs to know of this machine, as names and values. None is a secret.
    pub fn host_facts(&self) -> Vec<(&'static str, String)> {
        host_facts::gather(self.config())
    }

    /// Does what `ramet run builtin -- true` does.
    fn run_trial(&self) -> Result<VmInfo> {
        let options = RestoreOptions::default();
        let command = Exec { argv: vec!["true".into()], ..Default::default() };
        let start = |template: &Name| self.run(template, options.clone(), command.clone(), false);
        let run = self.with_template("builtin", &Shape::default(), &options, start)??;
        if let Session::Process(process) = run.session {
            process.output()?.success()?;
        }
        run.vm.remove().map(|_| run.info)
    }

    /// The room that is left where VMs and snapshots are stored.
    pub fn free_disk_bytes(&self) -> Result<u64> {
        self.host().free_disk_bytes()
    }

    /// The emulated host, if it is running.
    pub fn emulator_status(&self) -> Result<Option<EmulatorStatus>> {
        let status = Emulator::status_in(&emulator_folder(self.config()));
        status.map_err(|error| Error::from_source(ErrorKind::Failed, error))
    }

    /// Shuts down the VMs in the emulated host, and then the host. Returns whether it was running.
    pub fn stop_emulator(&self) -> Result<bool> {
        let stopped = Emulator::stop_in(&emulator_folder(self.config()));
        stopped.map_err(|error| Error::from_source(ErrorKind::Failed, error))
    }

    /// Runs a command in the emulated host itself, where BusyBox and `ramet` are.
    pub fn exec_in_emulator(&self, command: Exec) -> Result<Process> {
        let timeout = command.timeout;
        let connector = Connector::new(self.config().clone(), self.progress().clone());
        Ok(Process::new(connector.connect(&Service::Exec(Box::new(command)))?, timeout))
    }
}

fn if_taken(replace: bool) -> IfTaken {
    if replace { IfTaken::Replace } else { IfTaken::Refuse }
}
