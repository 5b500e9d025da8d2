//! Takes a VM from a record to a running guest: the one sequence behind every way to start one.
//!
//! Each step is a type, and only [`Armed`] has a way to run the guest.

use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use ramet_protocol::control::{Identity, Wake};
use ramet_vmm::api::{
    Answer, Built, DiskFiles, Fd, Generation, Launch, Request, Start, Timings, Wiring, link,
};
use rustix::fs::OFlags;

use super::store::Folder;
use super::vm::{LOG, OVERLAY, SOCKET, STATUS, Seen, Vm};
use super::{Local, failpoint, spawn};
use crate::error::Context;
use crate::info::micros;
use crate::name::{Id, random_bytes};
use crate::{CpuPolicy, Error, Name, Result, State};

/// Copying 64 GiB from a slow disk takes minutes.
const LOAD_PATIENCE: Duration = Duration::from_secs(1800);
const BOOT_PATIENCE: Duration = Duration::from_secs(90);
const WAKE_PATIENCE: Duration = Duration::from_secs(30);
/// Each added GiB has 16 MiB of page metadata for the guest to set up.
const PATIENCE_PER_ADDED_GIB: Duration = Duration::from_secs(15);

/// Times the phases of a launch.
#[derive(Clone, Debug)]
pub struct Stopwatch {
    started: Instant,
    lap: Instant,
    timings: Timings,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { started: Instant::now(), lap: Instant::now(), timings: Timings::new() }
    }

    pub fn lap(&mut self, phase: &str) {
        let took = std::mem::replace(&mut self.lap, Instant::now()).elapsed();
        self.timings.push((phase.into(), micros(took)));
    }

    /// Records a part of the last phase, which someone else has timed.
    pub fn part(&mut self, name: &str, micros: u64) {
        self.timings.push((name.into(), micros));
    }

    pub fn finish(mut self) -> Timings {
        self.timings.push(("total".into(), micros(self.started.elapsed())));
        self.timings
    }
}

/// Fields are dropped in order: the lifeline ends the VMM, and then the VM is recovered.
struct Launching {
    lifeline: UnixStream,
    vm: Vm,
    policy: CpuPolicy,
    booting: bool,
    /// A VM that comes out of hibernation stays who it was.
    same_identity: bool,
    watch: Stopwatch,
}

/// A VMM that is loading, in its cgroup and with no quota yet.
pub struct Loading(Launching);

/// A paused VMM whose CPU ceiling is in force.
pub struct Armed(Launching, Wiring);

/// A guest that runs, and has yet to confirm.
pub struct Resumed(Launching);

impl Local {
    /// `vm` is in a passing state. Its disk's layers are in `source`.
    pub(super) fn load(
        &self,
        vm: Vm,
        start: Start,
        source: Option<&Folder>,
        mut watch: Stopwatch,
    ) -> Result<Loading> {
        watch.lap("record");
        let (record, booting) = (&vm.record, matches!(start, Start::Boot { .. }));
        let policy = record.grants.cpu.policy(record.spec.vcpus)?;
        let entrance = match &record.cgroup {
            Ok(leaf) => leaf.provision(&policy, &record.spec, self.config.cpu_fence.as_ref())?,
            Err(_) => self.check_grants(record).map(|()| Default::default())?,
        };
        // Booting is the guest's own work.
        if booting || self.config.arm_at_spawn {
            record.cgroup.iter().try_for_each(|leaf| leaf.arm(&policy))?;
        }
        watch.lap("cgroup");
        failpoint("provisioned");

        let lifeline = spawn::spawn(&self.config, entrance, booting)?;
        failpoint("spawned");
        let launch = self.describe(&vm, start, source.unwrap_or(&vm.folder))?;
        vm.vmm().send(&lifeline, &launch)?;
        watch.lap("spawn");
        failpoint("loading");
        let same_identity = record.state == State::Waking;
        Ok(Loading(Launching { lifeline, vm, policy, booting, same_identity, watch }))
    }

    fn describe(&self, vm: &Vm, start: Start, source: &Folder) -> Result<Launch> {
        let (record, folder) = (&vm.record, &vm.folder);
        let disk = record.spec.linux.as_ref().map(|linux| {
            // A restored guest's disk is the snapshot's, and nothing more.
            let keep =
                if record.state == State::Starting { OFlags::empty() } else { OFlags::TRUNC };
            Ok(DiskFiles {
                layers: record.disk.hand_over(source)?,
                overlay: Fd::new(folder.writable(OVERLAY, keep).cannot("open the VM's disk")?),
                pages: linux.disk_pages,
                // A throwaway VM boots only to make an image's disk, which is read once it is gone.
                durable: !record.throwaway || matches!(start, Start::Boot { .. }),
                limits: record.grants.disk,
            })
        });
        Ok(Launch {
            kvm: Fd::new(super::open_kvm()?),
            two_level_paging: self.facts()?.two_level_paging,
            status: Fd::new(folder.writable(STATUS, OFlags::TRUNC).cannot("open the VM's status")?),
            vcpus: record.spec.vcpus,
            layout: record.spec.layout.clone(),
            disk: disk.transpose()?,
            start,
        })
    }
}

impl Loading {
    pub fn vm(&self) -> &Vm {
        &self.0.vm
    }

    /// Waits until memory and devices are set up, and then arms the ceiling.
    pub fn arm(self, first_stream: Option<UnixStream>) -> Result<Armed> {
        let mut this = self.0;
        let folder = &this.vm.folder;
        let listener =
            folder.remove_file(SOCKET).and_then(|()| UnixListener::bind(folder.short_path(SOCKET)));
        let wiring = Wiring {
            listener: Fd::new(listener.cannot("make the VM's socket")?),
            log: Fd::new(folder.writable(LOG, OFlags::APPEND).cannot("open the VM's log")?),
            first_stream: first_stream.map(Fd::new),
        };
        let Built { timings: inside, landlock } =
            this.vm.vmm().answer(&this.lifeline, LOAD_PATIENCE)?;
        this.vm.record.landlock = landlock;
        this.watch.lap("load");
        inside.iter().for_each(|(phase, took)| this.watch.part(&format!("load.{phase}"), *took));
        failpoint("loaded");
        this.vm.record.cgroup.iter().try_for_each(|leaf| leaf.arm(&this.policy))?;
        this.watch.lap("arm");
        failpoint("armed");
        Ok(Armed(this, wiring))
    }
}

impl Armed {
    pub fn resume(self) -> Result<Resumed> {
        let Self(mut this, wiring) = self;
        let generation = next_generation(&mut this.vm, this.booting, this.same_identity);
        let begin = Request::Begin(Box::new(wiring), generation);
        this.vm.vmm().send(&this.lifeline, &begin)?;
        failpoint("resumed");
        Ok(Resumed(this))
    }
}

impl Resumed {
    /// Waits for the guest to confirm. The VM ends with the returned socket if it is a throwaway.
    pub fn commit(self) -> Result<(Vm, UnixStream)> {
        let mut this = self.0;
        let confirmed = this.vm.vmm().answer::<()>(&this.lifeline, LOAD_PATIENCE);
        confirmed.map_err(|error| with_console(error, &this.vm))?;
        this.watch.lap("resume");
        let record = &mut this.vm.record;
        (record.timings, record.reason) = (this.watch.finish(), None);
        // The record comes last, so that one that says "running" is never of a VMM about to end.
        if !this.vm.record.throwaway {
            // A guest that has ended already is for the next command to notice.
            _ = link::send(&this.lifeline, &Request::Detach)
                .map(|()| link::receive::<Answer<()>>(&this.lifeline));
        }
        failpoint("detached");
        this.vm.enter(State::Running)?;
        Ok((this.vm, this.lifeline))
    }
}

/// Who the guest is to be once it runs.
pub fn next_generation(vm: &mut Seen, booting: bool, same_identity: bool) -> Generation {
    if !same_identity {
        vm.record.generation = Id::random();
    }
    let identity = |name: &Name| Identity {
        hostname: name.to_string(),
        machine_id: random_bytes(),
        boot_id: random_bytes(),
    };
    let wake = vm.record.spec.linux.as_ref().map(|linux| Wake {
        entropy: random_bytes(),
        clock: None,
        identity: (!same_identity).then(|| identity(&vm.name)),
        defaults: booting.then(|| linux.defaults.clone()),
        added_memory: Vec::new(),
        network: vm.record.grants.network.is_some(),
    });
    let added_gib = u32::try_from(vm.record.spec.layout.added >> 30).unwrap_or(0);
    let patience = if booting { BOOT_PATIENCE } else { WAKE_PATIENCE };
    let patience = patience + PATIENCE_PER_ADDED_GIB * added_gib;
    Generation { id: vm.record.generation.0, wake: wake.map(Box::new), timeout: patience }
}

/// The console's last lines are all that says why a guest did not start.
fn with_console(error: Error, vm: &Vm) -> Error {
    const LINES: usize = 12;
    let log = vm.folder.read(LOG, usize::MAX).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let lines: Vec<_> = log.lines().collect();
    let panic = lines.iter().position(|line| line.contains("Kernel panic"));
    let end = panic.map_or(lines.len(), |at| at + 1);
    match lines[end.saturating_sub(LINES)..end].join("\n") {
        last if last.is_empty() => error,
        last => {
            error.with(format_args!("; its console said:\n{}", ramet_protocol::printable(&last)))
        }
    }
}
