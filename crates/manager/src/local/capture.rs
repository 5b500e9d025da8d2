//! From a running VM to a snapshot.
//!
//! The pause covers only the VMM's dump of candidate pages into a scratch file. Comparing them with
//! the parent, hashing and syncing come after, and write files that no VMM has ever held.

use std::io::{BufReader, Seek};
use std::time::{Duration, SystemTime};

use ramet_memory::COPY_BUDGET;
use ramet_snapshot::Sections;
use ramet_vmm::api::{self, Fd, Request};

use super::store::{MANIFEST, Manifest, Pages, Snapshot, Staging, write_manifest};
use super::vm::{Ancestor, Vm};
use super::{Local, failpoint};
use crate::error::Context;
use crate::info::micros;
use crate::name::Id;
use crate::state::Action;
use crate::{Error, Name, Result, SnapshotInfo, State, VmInfo};

/// Writing 64 GiB to a slow disk takes minutes.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(1800);

/// A whole snapshot, in a folder that nobody else knows of.
pub struct Captured {
    staging: Staging,
    manifest: Manifest,
    state: Sections,
}

impl Captured {
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::new(self.staging.0.reopen().cannot("open the capture")?, self.state.clone())
    }

    /// From now on the VM's snapshots are differences from this one.
    pub fn become_parent_of(&self, vm: &mut Vm) -> Result<()> {
        let Manifest { id, parent, pages, .. } = &self.manifest;
        pages.link(&self.staging.0, &vm.folder)?;
        // Clones will boot from these layers after a power cut.
        self.staging.0.sync_files(pages.disk.file_names()).cannot("sync the disk's layers")?;
        let ancestor = Ancestor { id: *id, name: parent.clone() };
        vm.record.parent = Some((ancestor, pages.clone()));
        vm.enter(vm.record.state)?;
        vm.prune()
    }
}

impl Local {
    pub fn save(&self, vm: Name, name: Name, replace: bool) -> Result<SnapshotInfo> {
        let mut vm = self.lock(&vm)?;
        vm.permit(Action::Capture)?;
        self.check_snapshot_name(name.clone(), replace)?;
        let captured = self.capture(&mut vm, COPY_BUDGET, false)?;
        // The first restore tries again, and says why if it fails too.
        _ = captured.snapshot()?.flatten();
        captured.become_parent_of(&mut vm)?;
        self.snapshots.publish(&captured.staging, &name, replace)?;
        vm.record.parent.iter_mut().for_each(|(parent, _)| parent.name = Some(name.clone()));
        vm.enter(vm.record.state)?;
        drop(vm);
        self.inspect_snapshot(name)
    }

    pub fn hibernate(&self, name: Name) -> Result<VmInfo> {
        let mut vm = self.lock(&name)?;
        vm.permit(Action::Capture)?;
        if vm.record.throwaway {
            return Err(Error::invalid(
                "the VM of a `run` ends with that command, and cannot hibernate",
            ));
        }
        vm.enter(State::Hibernating)?;
        let budget = COPY_BUDGET.max(vm.record.spec.layout.pages() / 16);
        let captured = self.capture(&mut vm, budget, true)?;
        captured.become_parent_of(&mut vm)?;
        vm.folder.link_from(&captured.staging.0, MANIFEST).cannot("keep the VM's state")?;
        vm.sync(captured.manifest.pages.file_names().chain([MANIFEST.into()]))?;
        failpoint("memory-saved");
        vm.enter(State::Hibernated)?;
        vm.sync([])?;
        vm.settle(State::Hibernated, None)?;
        vm.info()
    }

    /// `budget` is how many scattered pages a restore of it may copy.
    pub(super) fn capture(&self, vm: &mut Vm, budget: u64, stay_paused: bool) -> Result<Captured> {
        let (staging, record) = (Staging::new(&self.config.home)?, &vm.record);
        let booted = || (None, Pages { ram: Default::default(), disk: record.disk.clone() });
        let (parent, mut pages) =
            record.parent.clone().map_or_else(booted, |(parent, pages)| (Some(parent), pages));
        pages.link(&vm.folder, &staging.0)?;

        let (id, scratch) =
            (Id::random(), Fd::new(staging.0.scratch().cannot("make a scratch file")?));
        let parent_id = parent.as_ref().map(|parent| parent.id.0);
        let request =
            api::Capture { id: id.0, parent: parent_id, scratch: scratch.clone(), stay_paused };
        failpoint("capturing");
        let captured = vm.vmm().ask(&Request::Capture(request), CAPTURE_PATIENCE);
        let api::Captured { mut state, pause } =
            captured.cannot(format_args!("capture {}", vm.name))?;
        failpoint("captured");

        let mut stream = BufReader::with_capacity(64 << 10, scratch.file());
        stream.rewind().cannot("read the scratch file")?;
        let stored_bytes = pages.add_changes(&staging.0, &record.spec, stream)?;
        failpoint("layers-written");

        let mut manifest = Manifest {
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
        manifest.plan(&staging.0, budget)?;
        state.put(&manifest);
        write_manifest(&staging.0, &state)?;
        Ok(Captured { staging, manifest, state })
    }
}
