//! From a snapshot to running VMs: clones, forks, throwaways, and putting a VM back in place.

use std::io::Write;
use std::os::unix::net::UnixStream;

use ramet_memory::{COPY_BUDGET, Layout, RestoreMode};
use ramet_vmm::api::Start;
use ramet_vmm::machine::Peripherals;

use super::launch::{Armed, Loading, Stopwatch};
use super::rewind::can_rewind;
use super::store::Snapshot;
use super::vm::{Ancestor, Record, Vm};
use super::{Local, failpoint};
use crate::error::Context;
use crate::state::Action;
use crate::{Clones, Error, Name, RestoreInfo, RestoreOptions, Result, State, VmInfo};

/// Clones that load side by side. Each holds a few descriptors meanwhile.
const BATCH: usize = 16;
/// What an empty socket is sure to take without blocking.
const SOCKET_ROOM: usize = 16 << 10;

/// What a throwaway clone finds on its first stream to the agent.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct FirstRequest {
    pub bytes: Vec<u8>,
    /// Whether the caller will write more.
    pub more: bool,
}

impl FirstRequest {
    fn send(self, mut stream: &UnixStream) -> Result<()> {
        stream.write_all(&self.bytes).cannot("send the command")?;
        if !self.more {
            stream.shutdown(std::net::Shutdown::Write).cannot("end the command's input")?;
        }
        Ok(())
    }
}

/// A snapshot that this host can restore, and how it will.
pub struct Source<'a> {
    pub snapshot: &'a Snapshot<'a>,
    /// What it is to the VMs that come from it.
    pub ancestor: Ancestor,
    pub layout: Layout,
    pub info: RestoreInfo,
    pub options: RestoreOptions,
}

impl Source<'_> {
    /// Only a snapshot that will be restored again is `hinted`.
    fn start(&self, record: &Record, hinted: bool) -> Result<Start> {
        let Snapshot { manifest, state, folder, .. } = self.snapshot;
        let layers = match self.info.mode {
            RestoreMode::Mmap => self.snapshot.mappable_ram()?,
            RestoreMode::Copy | RestoreMode::OnDemand => manifest.pages.ram.hand_over(folder)?,
        };
        let hint = || self.snapshot.hint(self.info.mode, record.grants.network.is_some());
        Ok(Start::Restore {
            id: manifest.id.0,
            state: state.clone(),
            layers,
            captured_pages: manifest.spec.layout.pages(),
            mode: self.info.mode,
            prefault: self.options.prefault,
            hint: hinted.then(hint).flatten(),
        })
    }

    pub fn stamp(&self, record: &mut Record) {
        let manifest = &self.snapshot.manifest;
        record.spec = manifest.spec.clone();
        record.spec.layout = self.layout.clone();
        record.platform = manifest.platform.clone();
        record.disk = manifest.pages.disk.clone();
        record.origin = Some(self.ancestor.clone());
        record.parent = Some((self.ancestor.clone(), manifest.pages.clone()));
        record.restore = Some(self.info.clone());
    }

    pub fn link_into(&self, vm: &Vm) -> Result<()> {
        self.snapshot.manifest.pages.link(self.snapshot.folder, &vm.folder)
    }
}

impl Local {
    pub fn clone_snapshot(
        &self,
        name: Name,
        clones: Clones,
        options: RestoreOptions,
    ) -> Result<Vec<VmInfo>> {
        let (watch, names) = (Stopwatch::start(), clones.names(&name)?);
        let (folder, state) = self.snapshots.open(&name)?;
        let snapshot = Snapshot::new(&folder, state)?;
        self.clone_all(&self.source(&snapshot, Some(name), options)?, &names, watch)
    }

    pub fn fork(&self, name: Name, clones: Clones, options: RestoreOptions) -> Result<Vec<VmInfo>> {
        let (mut watch, names) = (Stopwatch::start(), clones.names(&name)?);
        let mut vm = self.lock(&name)?;
        vm.permit(Action::Capture)?;
        // A flattened file that only these clones will use is seldom worth writing.
        let budget = COPY_BUDGET.max(vm.record.spec.layout.pages() / 16 / names.len() as u64);
        let captured = self.capture(&mut vm, budget, false)?;
        captured.become_parent_of(&mut vm)?;
        drop(vm);
        watch.lap("capture");
        let snapshot = Snapshot { lasting: false, ..captured.snapshot()? };
        watch.part("capture.pause", snapshot.manifest.pause_us);
        let source = self.source(&snapshot, snapshot.manifest.parent.clone(), options)?;
        self.clone_all(&source, &names, watch)
    }

    /// Starts a throwaway clone, with `first` already on its first stream. Returns that stream,
    /// and the socket that the VM ends with.
    pub fn run(
        &self,
        name: Name,
        options: RestoreOptions,
        first: FirstRequest,
    ) -> Result<(VmInfo, UnixStream, UnixStream)> {
        let watch = Stopwatch::start();
        let (folder, state) = self.snapshots.open(&name)?;
        let snapshot = Snapshot::new(&folder, state)?;
        let source = self.source(&snapshot, Some(name), options)?;
        let loading = self.load_clone(&source, &Name::generate("run"), true, watch)?;

        let (stream, theirs) = UnixStream::pair().cannot("make a socket")?;
        let mut first = Some(first).filter(|_| snapshot.manifest.spec.linux.is_some());
        first
            .take_if(|first| first.bytes.len() <= SOCKET_ROOM)
            .map_or(Ok(()), |first| first.send(&stream))?;
        let (vm, lifeline) = loading.arm(Some(theirs))?.resume()?.commit()?;
        first.map_or(Ok(()), |first| first.send(&stream))?;
        Ok((vm.info()?, stream, lifeline))
    }

    pub fn restore(&self, vm: Name, name: Name, options: RestoreOptions) -> Result<VmInfo> {
        if let Some(info) = self.rewind_again(&vm, &name, &options) {
            return Ok(info);
        }
        let (watch, mut vm) = (Stopwatch::start(), self.lock(&vm)?);
        let (folder, state) = self.snapshots.open(&name)?;
        let snapshot = Snapshot::new(&folder, state)?;

        // Like its limits, the size that a VM was given stays, where the snapshot allows it.
        let kept = Some(vm.record.spec.layout.bytes()).filter(|_| {
            vm.record.origin.as_ref().is_some_and(|origin| origin.id == snapshot.manifest.id)
        });
        let sized = RestoreOptions { memory: options.memory.or(kept), ..options.clone() };
        let source = self.source(&snapshot, Some(name), sized)?;
        if can_rewind(&vm, &source) {
            return self.rewind(vm, &source, options, watch);
        }
        if vm.record.throwaway {
            return Err(Error::invalid("the VM of a `run` can only go back to its own snapshot"));
        }

        let mut record = vm.record.clone();
        source.stamp(&mut record);
        self.regrant(&mut record, source.options.grants.clone())?;
        self.check_grants(&record)?;
        ramet_memory::check_address_space(&source.layout).map_err(Error::failed)?;
        snapshot.verify(false)?;
        let start = source.start(&record, true)?;
        source.link_into(&vm)?;
        failpoint("validated");

        vm.enter(State::Restoring)?;
        vm.sync_if_lasting([])?;
        vm.vmm().kill_and_wait()?;
        failpoint("vmm-killed");
        vm.record.cgroup.iter().try_for_each(|leaf| leaf.remove())?;
        *vm.record_mut() = Record { serial: vm.record.serial, ..record };
        vm.enter(State::Restoring)?;
        let (vm, _) = self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?;
        vm.sync_if_lasting([super::vm::OVERLAY.into()])?;
        vm.prune()?;
        vm.info()
    }

    /// Brings a hibernated VM back from the snapshot in its own folder.
    pub(super) fn wake(&self, mut vm: Vm, watch: Stopwatch) -> Result<VmInfo> {
        let folder = super::vm::open_folder(&self.config.home, &vm.name)?;
        let state = super::store::read_manifest(&folder)?;
        let snapshot =
            Snapshot::new(&folder, state.ok_or_else(|| Error::failed("its memory is gone"))?)?;
        let mode = vm.record.restore.as_ref().map(|info| info.requested).unwrap_or_default();
        let options = RestoreOptions { mode, ..Default::default() };
        let source = self.source(&snapshot, snapshot.manifest.parent.clone(), options)?;
        let start = source.start(&vm.record, false)?;
        source.stamp(vm.record_mut());
        self.regrant(vm.record_mut(), Default::default())?;
        vm.enter(State::Waking)?;
        let (vm, _) = self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?;
        vm.prune()?;
        vm.info()
    }

    /// Makes every check that needs no VM.
    fn source<'a>(
        &self,
        snapshot: &'a Snapshot,
        name: Option<Name>,
        options: RestoreOptions,
    ) -> Result<Source<'a>> {
        let manifest = &snapshot.manifest;
        manifest.check_runs_on(&self.facts()?.platform)?;
        options.check_mode()?;
        let captured = &manifest.spec.layout;
        let layout = captured
            .grown_to(options.memory.unwrap_or(captured.bytes()))
            .map_err(Error::invalid)?;

        let ranges: Vec<_> = captured.spans().iter().map(|span| span.addresses()).collect();
        let devices: &[_] = if manifest.spec.linux.is_some() { &Peripherals::ACCESS } else { &[] };
        let fallback = match options.mode {
            RestoreMode::Mmap => ramet_memory::gate(captured, &ranges, devices).err(),
            RestoreMode::Copy => None,
            RestoreMode::OnDemand => {
                ramet_memory::check_userfaultfd().map(|()| None).map_err(Error::invalid)?
            }
        };
        let fallback = fallback.map(|reason| ramet_protocol::printable(&reason.to_string()));
        if let Some(reason) = fallback.as_ref().filter(|_| options.strict) {
            return Err(Error::invalid(format_args!(
                "--strict, and memory cannot be mapped: {reason}"
            )));
        }
        let info = RestoreInfo {
            requested: options.mode,
            mode: if fallback.is_some() { RestoreMode::Copy } else { options.mode },
            fallback,
            // On KVM a page walk that finds no memory slot cannot be retried.
            registration: "eager".into(),
            rewound: false,
        };
        Ok(Source { snapshot, ancestor: Ancestor { id: manifest.id, name }, layout, info, options })
    }

    /// Makes all of the clones, or none.
    fn clone_all(&self, source: &Source, names: &[Name], watch: Stopwatch) -> Result<Vec<VmInfo>> {
        let mut made = Vec::new();
        let mut first_watch = Some(watch);
        let outcome = names.chunks(BATCH).try_for_each(|batch| {
            let mut watch = || first_watch.take().unwrap_or_else(Stopwatch::start);
            let loading = batch.iter().map(|name| self.load_clone(source, name, false, watch()));
            let loading = loading.collect::<Result<Vec<_>>>()?;
            let resumed = loading.into_iter().map(|vm| vm.arm(None).and_then(Armed::resume));
            for resumed in resumed.collect::<Result<Vec<_>>>()? {
                let (vm, _) = resumed.commit()?;
                made.push(vm.info()?);
                vm.sync_if_lasting([])?;
            }
            Ok(())
        });
        outcome
            .inspect_err(|_| made.iter().for_each(|vm| _ = self.remove(vm.name.clone(), true)))?;
        Ok(made)
    }

    fn load_clone(
        &self,
        source: &Source,
        name: &Name,
        throwaway: bool,
        mut watch: Stopwatch,
    ) -> Result<Loading> {
        let manifest = &source.snapshot.manifest;
        let (spec, grants) = (manifest.spec.clone(), source.options.grants.clone());
        let mut record = self.new_record(spec, manifest.platform.clone(), grants, throwaway)?;
        source.stamp(&mut record);
        let start = source.start(&record, source.snapshot.lasting)?;
        watch.lap("open");
        let vm = Vm::reserve(&self.config.home, name, record)?;
        let loading = self.load(vm, start, Some(source.snapshot.folder), watch)?;
        source.link_into(loading.vm())?;
        Ok(loading)
    }
}
