//! From a running VM to a snapshot: saving, hibernating, and the first half of a fork.
//!
//! The pause covers only the VMM's dump of candidate pages into a scratch file. Flushing the guest's
//! disk comes before it. Comparing with the parent, hashing and syncing come after, and write files
//! that no VMM has ever held.

use std::io::{self, BufReader, Seek};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use ramet_core::{Context, Error, Id, Name, Result, failpoint};
use ramet_memory::{COPY_BUDGET, RestoreMode};
use ramet_protocol::FLUSH_VERSION;
use ramet_protocol::ipc::Fd;
use ramet_protocol::service::Exec;
use ramet_snapshot::PAGE;
use ramet_store::{
    Folder, IfTaken, LayerFiles, Layers, MANIFEST, Manifest, Pages, Snapshot, Staging,
};
use ramet_vmm::api::{self, FLUSH_TIMEOUT, Request};
use ramet_vmm::stopwatch::micros;

use crate::guest_command;
use crate::info::VmInfo;
use crate::locked::LockedVm;
use crate::record::Ancestor;
use crate::state::{Action, Lifetime, State, Transition};
use crate::vm::{OVERLAY, Vm};
use crate::vmm::REQUEST_TIMEOUT;

/// Writing 64 GiB to a slow disk takes minutes.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(1800);

/// What a running guest does once it has been captured.
#[derive(Clone, Copy, PartialEq)]
pub enum Afterwards {
    KeepRunning,
    StayPaused,
}

/// A whole snapshot, in a folder that nobody else knows of.
pub struct Captured {
    pub snapshot: Snapshot,
    pub staging: Staging,
}

pub fn save(vm: LockedVm, name: &Name, if_taken: IfTaken) -> Result<()> {
    save_with(vm, name, if_taken, |_| Ok(()))
}

/// Like [`save`], and `add_files` gets the snapshot's folder before it is published.
pub fn save_with(
    mut vm: LockedVm,
    name: &Name,
    if_taken: IfTaken,
    add_files: impl FnOnce(&Folder) -> ramet_snapshot::Result<()>,
) -> Result<()> {
    let snapshots = &vm.node.store.snapshots;
    vm.permit(Action::Capture)?;
    snapshots.check_name(name, if_taken)?;
    flush_guest(&vm)?;
    let Captured { snapshot, staging } = capture(&vm, COPY_BUDGET, Afterwards::KeepRunning)?;
    // This builds the flattened file, if there is to be one. The first restore tries again, and
    // says why if it fails too.
    if snapshot.manifest.flatten {
        _ = snapshot.ram_files(RestoreMode::Mmap);
    }
    add_files(&staging.folder).cannot(format_args!("save {name}"))?;
    adopt_as_parent(&mut vm, &snapshot)?;
    snapshots.publish(&staging, name, if_taken)?;
    if let Some((parent, _)) = &mut vm.record.parent {
        parent.name = Some(name.clone());
    }
    let stored = vm.store_record();
    failpoint("parent-named");
    // Dropping `staging` waits for the readers of what was replaced, who may want this lock.
    drop(vm);
    stored
}

pub fn hibernate(mut vm: LockedVm) -> Result<VmInfo> {
    vm.permit(Action::Capture)?;
    if vm.record.lifetime == Lifetime::Throwaway {
        return Err(Error::invalid(
            "the VM of a `run` ends with that command, and cannot hibernate",
        ));
    }
    flush_guest(&vm)?;
    vm.record.was_paused = vm.record.state == State::Paused;
    vm.transition(Transition::BeginHibernating)?;
    let captured = capture(&vm, copy_budget_for(&vm, 1), Afterwards::StayPaused)?;
    let pages = &captured.snapshot.manifest.pages;
    adopt_as_parent(&mut vm, &captured.snapshot)?;
    vm.folder.link_from(&captured.staging.folder, MANIFEST).cannot("keep the VM's state")?;
    vm.sync(pages.file_names().chain([MANIFEST.into()]))?;
    failpoint("memory-saved");

    let written_before = vm.record.hibernated_disk_bytes;
    let total = written_before + stored_bytes(&vm, &pages.disk)?;
    vm.record.hibernated_disk_bytes = total.saturating_sub(stored_bytes(&vm, &vm.record.disk)?);
    if let Err(error) = vm.transition(Transition::Hibernated) {
        vm.record.hibernated_disk_bytes = written_before;
        return Err(error);
    }
    vm.sync([])?;
    vm.end_vmm(Transition::Hibernated, None)?;
    vm.info()
}

pub fn flush(vm: &LockedVm) -> Result<VmInfo> {
    vm.permit(Action::Capture)?;
    flush_guest(vm)?;
    vm.info()
}

/// How many scattered pages each of `restores` may copy, from a capture that only they will use.
/// A flattened file is seldom worth writing for them.
pub fn copy_budget_for(vm: &Vm, restores: usize) -> u64 {
    COPY_BUDGET.max(vm.record.spec.layout.pages() / 16 / restores as u64)
}

/// `copy_budget` is how many scattered pages a restore of it may copy.
pub fn capture(vm: &LockedVm, copy_budget: u64, afterwards: Afterwards) -> Result<Captured> {
    let store = &vm.node.store;
    let record = &vm.record;
    let staging = store.temporary.stage()?;
    let (parent, mut pages) = match record.parent.clone() {
        Some((parent, pages)) => (Some(parent), pages),
        None => (None, Pages { ram: Layers::default(), disk: record.disk.clone() }),
    };
    staging.folder.link_layers(&vm.folder, pages.file_names())?;

    let id = Id::random();
    let scratch = Scratch::new(vm, &staging)?;
    let request = Request::Capture(api::Capture {
        id: id.0,
        parent: parent.as_ref().map(|parent| parent.id.0),
        scratch: scratch.file.clone(),
        stay_paused: afterwards == Afterwards::StayPaused,
    });
    failpoint("capturing");
    let captured = vm.vmm().ask(&request, CAPTURE_TIMEOUT);
    let api::Captured { state, pause } = captured.cannot(format_args!("capture {}", vm.name))?;
    failpoint("captured");

    let mut stream = BufReader::with_capacity(64 << 10, scratch.file.file());
    stream.rewind().cannot("read the scratch file")?;
    let layers = store.layers_in(&staging.folder);
    let stored_bytes = layers.add_changes(&mut pages, &record.spec, stream)?;
    drop(scratch);
    failpoint("layers-written");

    let manifest = Manifest {
        id,
        created: SystemTime::now(),
        parent: parent.and_then(|parent| parent.name),
        spec: record.spec.clone(),
        platform: record.platform.clone(),
        pages,
        stored_bytes,
        pause_us: micros(pause),
        flatten: false,
    };
    let snapshot = store.complete_snapshot(&staging, manifest, state, copy_budget)?;
    Ok(Captured { snapshot, staging })
}

/// The file that a VMM dumps pages into. They count as the VM's memory until they are written back,
/// and on tmpfs for good, so its limit has room for them while the file has any.
struct Scratch<'a> {
    file: Fd,
    vm: &'a Vm,
}

impl<'a> Scratch<'a> {
    fn new(vm: &'a Vm, staging: &Staging) -> Result<Self> {
        let file = Fd::new(staging.folder.scratch().cannot("make a scratch file")?);
        if let Ok(cgroup) = &vm.record.cgroup {
            let overlay = vm.folder.read_only(OVERLAY).and_then(|overlay| overlay.metadata());
            let disk_bytes = overlay.map_or(0, |overlay| overlay.blocks() * 512);
            cgroup
                .set_extra_memory(vm.record.size(), vm.record.spec.layout.bytes() + disk_bytes)?;
        }
        Ok(Self { file, vm })
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // The VMM may not have closed it yet.
        _ = self.file.file().set_len(0);
        if let Ok(cgroup) = &self.vm.record.cgroup {
            _ = cgroup.set_extra_memory(self.vm.record.size(), 0);
        }
    }
}

/// From now on the VM's snapshots are differences from this capture of it.
pub fn adopt_as_parent(vm: &mut LockedVm, captured: &Snapshot) -> Result<()> {
    let Manifest { id, parent, pages, .. } = &captured.manifest;
    vm.folder.link_layers(&captured.folder, pages.file_names())?;
    // Clones will boot from these layers after a power cut.
    captured.folder.sync_files(pages.disk.file_names()).cannot("sync the disk's layers")?;
    vm.record.parent = Some((Ancestor { id: *id, name: parent.clone() }, pages.clone()));
    vm.store_record()?;
    failpoint("parent-adopted");
    vm.prune()
}

fn stored_bytes(vm: &LockedVm, layers: &Layers) -> Result<u64> {
    Ok(vm.node.store.layers_in(&vm.folder).chain(layers)?.stored_pages() * PAGE)
}

/// Gets what the guest has written onto its disk, so that a clone that boots cold finds it there.
pub fn flush_guest(vm: &Vm) -> Result<()> {
    let Some(linux) = vm.record.spec.linux() else { return Ok(()) };
    if linux.protocol >= FLUSH_VERSION {
        let flushed = vm.vmm().ask(&Request::Flush, FLUSH_TIMEOUT + REQUEST_TIMEOUT);
        return flushed.cannot(format_args!("flush {}", vm.name));
    }
    if vm.record.state != State::Running || !run_sync(vm).unwrap_or(false) {
        let fix = if vm.record.spec.boot.stock { "stop and start it" } else { "boot a new VM" };
        tracing::warn!(
            "the agent in {} is from an earlier Ramet and cannot flush its disk, so recent writes \
             are saved in its memory only; {fix} to get the present agent",
            vm.name
        );
    }
    Ok(())
}

/// Runs the image's own `sync`, and returns whether it succeeded.
fn run_sync(vm: &Vm) -> io::Result<bool> {
    let command = Exec { argv: vec!["sync".into()], user: Some("0".into()), ..Default::default() };
    guest_command::run(vm, command, &[], REQUEST_TIMEOUT)
}
