//! Takes a VM from a record to a running guest: the one sequence behind every way to start one.
//!
//! Each step is a type, and only [`Armed`] has a way to run the guest. So no guest runs before its
//! CPU limit is in force.

use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use ramet_cgroup::{CpuPolicy, Entry};
use ramet_core::{Context, Error, Id, Result, failpoint, random_bytes};
use ramet_devices::{DiskLimits, OverlayLifetime};
use ramet_protocol::control::{Identity, Wake};
use ramet_protocol::ipc::Fd;
use ramet_store::{Access, Folder, OpenFile};
use ramet_vmm::api::{Built, DiskFiles, Generation, Launch, LayerFile, Request, Start, Wiring};
use ramet_vmm::stopwatch::Stopwatch;
use rustix::fs::OFlags;

use crate::locked::LockedVm;
use crate::runtime::VmmStart;
use crate::state::{Lifetime, State, Transition};
use crate::vm::{CONSOLE_LOG, OVERLAY, VMM_LOG, Vm};
use crate::vmm::{REQUEST_TIMEOUT, SOCKET, STATUS};
use crate::{helpers, notices};

/// Copying 64 GiB from a slow disk takes minutes.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1800);
const BOOT_TIMEOUT: Duration = Duration::from_secs(90);
const WAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Each added GiB has 16 MiB of page metadata for the guest to set up.
const TIMEOUT_PER_ADDED_GIB: Duration = Duration::from_secs(15);

/// Why a guest is about to run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Occasion {
    Boot,
    /// It comes from a snapshot, and becomes someone new.
    Restore,
    /// It comes out of hibernation, and stays who it was.
    Wake,
}

/// Fields are dropped in order: the lifeline ends the VMM, and then the VM is recovered.
struct Launching<'n> {
    lifeline: UnixStream,
    vm: LockedVm<'n>,
    policy: CpuPolicy,
    occasion: Occasion,
    watch: Stopwatch,
}

/// A VMM that is loading, in its cgroup and with no quota yet.
pub struct Loading<'n>(Launching<'n>);

/// A paused VMM whose CPU limit is in force.
pub struct Armed<'n>(Launching<'n>, Wiring);

/// A guest that runs, and has yet to confirm.
pub struct Resumed<'n>(Launching<'n>);

/// A VM whose record says that it is running.
pub struct Launched<'n> {
    pub vm: LockedVm<'n>,
    /// A throwaway VM ends when this closes.
    pub lifeline: UnixStream,
}

/// All the steps, for one VM that has its layers in its own folder.
pub fn launch(vm: LockedVm<'_>, start: Start, watch: Stopwatch) -> Result<Launched<'_>> {
    Loading::begin(vm, start, None, watch)?.arm(None)?.resume()?.commit()
}

impl<'n> Loading<'n> {
    /// `vm` is in a transient state. Its disk's layers are in `disk_folder`, or else in its own.
    pub fn begin(
        mut vm: LockedVm<'n>,
        start: Start,
        disk_folder: Option<&Folder>,
        mut watch: Stopwatch,
    ) -> Result<Self> {
        watch.lap("record");
        let node = vm.node;
        let record = &vm.record;
        let occasion = match (&start, record.state) {
            (Start::Boot { .. }, _) => Occasion::Boot,
            (Start::Restore { .. }, State::Waking) => Occasion::Wake,
            (Start::Restore { .. }, _) => Occasion::Restore,
        };
        let policy = record.grants.cpu.policy(record.spec.vcpus)?;
        let entry = match &record.cgroup {
            Ok(cgroup) => {
                let _kept = node.keep_hierarchy()?;
                cgroup.provision(&policy, record.size(), node.settings.cpu_fence.as_ref())?
            }
            Err(_) => node.check_cpu_limits(record).map(|()| Entry::default())?,
        };
        // Booting is the guest's own work.
        if occasion == Occasion::Boot || node.settings.arm_at_spawn {
            arm_cgroup(&vm, &policy)?;
        }
        watch.lap("cgroup");
        failpoint("provisioned");

        let lifeline = start_vmm(&mut vm, entry)?;
        failpoint("spawned");
        let record = &vm.record;
        let launch = Launch {
            kvm: Fd::new(node.runtime.open_kvm()?),
            two_level_paging: node.kvm()?.two_level_paging,
            status: Fd::new(
                vm.folder.writable(STATUS, OFlags::TRUNC).cannot("open the VM's status")?,
            ),
            vcpus: record.spec.vcpus,
            layout: record.spec.layout.clone(),
            disk: disk_files(&vm, disk_folder.unwrap_or(&vm.folder), occasion)?,
            start,
        };
        vm.vmm().send(&lifeline, &launch)?;
        watch.lap("spawn");
        failpoint("loading");
        Ok(Self(Launching { lifeline, vm, policy, occasion, watch }))
    }

    pub fn vm(&self) -> &Vm {
        &self.0.vm
    }

    /// The guest goes on as who it was in its snapshot, as it does after hibernation.
    pub fn keeping_identity(mut self) -> Self {
        self.0.occasion = Occasion::Wake;
        self
    }

    /// Waits until memory and devices are set up, and then writes the CPU limit to the cgroup.
    pub fn arm(self, first_stream: Option<UnixStream>) -> Result<Armed<'n>> {
        let mut this = self.0;
        let folder = &this.vm.folder;
        let listener =
            folder.remove_file(SOCKET).and_then(|()| UnixListener::bind(folder.short_path(SOCKET)));
        let wiring = Wiring {
            listener: Fd::new(listener.cannot("make the VM's socket")?),
            log: Fd::new(folder.writable(CONSOLE_LOG, OFlags::APPEND).cannot("open the VM's log")?),
            first_stream: first_stream.map(Fd::new),
        };
        let built = this.vm.vmm().receive(&this.lifeline, LOAD_TIMEOUT);
        let Built { timings, landlock } = built.map_err(|error| with_logs(error, &this.vm))?;
        this.vm.record.landlock = landlock;
        this.watch.lap("load");
        for (phase, took) in timings {
            this.watch.record(&format!("load.{phase}"), took);
        }
        failpoint("loaded");
        arm_cgroup(&this.vm, &this.policy)?;
        this.watch.lap("arm");
        failpoint("armed");
        Ok(Armed(this, wiring))
    }
}

impl<'n> Armed<'n> {
    pub fn resume(self) -> Result<Resumed<'n>> {
        let Self(mut this, wiring) = self;
        let generation = next_generation(&mut this.vm, this.occasion);
        this.vm.vmm().send(&this.lifeline, &Request::Begin(Box::new(wiring), generation))?;
        failpoint("resumed");
        Ok(Resumed(this))
    }
}

impl<'n> Resumed<'n> {
    /// Waits for the guest to confirm, starts its network and its ports, and records it as running.
    pub fn commit(self) -> Result<Launched<'n>> {
        let mut this = self.0;
        let vm = &mut this.vm;
        let confirmed = vm.vmm().receive::<()>(&this.lifeline, LOAD_TIMEOUT);
        confirmed.map_err(|error| with_logs(error, vm))?;
        this.watch.lap("resume");

        let is_new = vm.record.state == State::Creating;
        let kinds = helpers::granted(vm);
        let helpers = helpers::start(vm.node.runtime.as_ref(), vm, &kinds, helpers::BIND_TIMEOUT);
        if is_new {
            helpers.clone()?;
        }
        if !kinds.is_empty() {
            this.watch.lap("helpers");
            failpoint("helpers-started");
        }

        vm.record.timings = this.watch.finish();
        vm.record.reason = None;
        vm.record.overlay_bytes = None;
        // The record comes last, so that one that says "running" is never of a VMM about to end.
        // A guest that has ended already is for the next command to notice.
        if vm.record.lifetime == Lifetime::Lasting
            && vm.vmm().send(&this.lifeline, &Request::Detach).is_ok()
        {
            _ = vm.vmm().receive::<()>(&this.lifeline, REQUEST_TIMEOUT);
        }
        failpoint("detached");
        vm.transition(Transition::Launched)?;
        if is_new {
            vm.sync_if_lasting([])?;
        } else {
            vm.sync_if_lasting([OVERLAY.into()])?;
            vm.prune()?;
        }
        notices::after_launch(&vm.node.home, &vm.record);
        // A VM that existed before is worth more than its ports. Recovery tries them again.
        helpers
            .map_err(|error| error.append(format_args!("; {} is running without it", vm.name)))?;
        Ok(Launched { vm: this.vm, lifeline: this.lifeline })
    }
}

/// Who the guest is to be once it runs.
pub fn next_generation(vm: &mut Vm, occasion: Occasion) -> Generation {
    let mut identity = None;
    if occasion != Occasion::Wake {
        vm.record.generation = Id::random();
        identity = Some(Identity {
            hostname: vm.name.to_string(),
            machine_id: random_bytes(),
            boot_id: random_bytes(),
        });
    }
    let wake = vm.record.spec.linux().map(|linux| Wake {
        entropy: Default::default(),
        clock: None,
        identity,
        defaults: (occasion == Occasion::Boot).then(|| linux.defaults.clone()),
        added_memory: Vec::new(),
        network: vm.record.grants.network.is_some(),
    });
    let added_gib = u32::try_from(vm.record.spec.layout.added >> 30).unwrap_or(0);
    let timeout = if occasion == Occasion::Boot { BOOT_TIMEOUT } else { WAKE_TIMEOUT };
    let timeout = timeout + TIMEOUT_PER_ADDED_GIB * added_gib;
    Generation { id: vm.record.generation.0, wake: wake.map(Box::new), timeout }
}

pub fn layer_files(files: Vec<OpenFile>) -> Vec<LayerFile> {
    files.into_iter().map(|OpenFile { file, path }| LayerFile { fd: Fd::new(file), path }).collect()
}

/// Starts it uncapped if its cgroup turns out to be out of reach, and no limit was asked for.
fn start_vmm(vm: &mut LockedVm, entry: Entry) -> Result<UnixStream> {
    let node = vm.node;
    let why = match node.runtime.start_vmm(entry, vm.open_process_log(VMM_LOG)?)? {
        VmmStart::Started(lifeline) => return Ok(lifeline),
        VmmStart::CgroupOutOfReach(why) => why,
    };
    std::mem::replace(&mut vm.record.cgroup, Err(why)).map_err(Error::failed)?.remove()?;
    node.check_cpu_limits(&vm.record)?;
    start_vmm(vm, Entry::default())
}

fn arm_cgroup(vm: &Vm, policy: &CpuPolicy) -> Result<()> {
    match &vm.record.cgroup {
        Ok(cgroup) => Ok(cgroup.arm(policy)?),
        Err(_) => Ok(()),
    }
}

fn disk_files(vm: &LockedVm, folder: &Folder, occasion: Occasion) -> Result<Option<DiskFiles>> {
    let record = &vm.record;
    let Some(linux) = record.spec.linux() else { return Ok(None) };
    // A restored guest's disk is the snapshot's, and nothing more.
    let overlay = match record.state {
        State::Starting => vm.folder.existing(OVERLAY),
        _ => vm.folder.writable(OVERLAY, OFlags::TRUNC),
    };
    let granted = record.grants.disk;
    let left =
        granted.max_written_bytes.map(|max| max.saturating_sub(record.hibernated_disk_bytes));
    Ok(Some(DiskFiles {
        layers: layer_files(vm.node.store.layers_in(folder).files(&record.disk, Access::Read)?),
        overlay: Fd::new(overlay.cannot("open the VM's disk")?),
        pages: linux.disk_pages,
        overlay_lifetime: match (record.lifetime, occasion) {
            // A throwaway VM boots only for a build, which reads its disk once it is gone.
            (Lifetime::Lasting, _) | (_, Occasion::Boot) => OverlayLifetime::OutlastsVmm,
            (Lifetime::Throwaway, _) => OverlayLifetime::EndsWithVmm,
        },
        limits: DiskLimits { max_written_bytes: left, ..granted },
    }))
}

/// The logs go with a new VM that fails, and are all that says why.
fn with_logs(mut error: Error, vm: &Vm) -> Error {
    for (whose, lines) in [("console", vm.console_tail()), ("log", vm.process_log_tail())] {
        if !lines.is_empty() {
            error = error.append(format_args!("; its {whose} said:\n{lines}"));
        }
    }
    error
}
