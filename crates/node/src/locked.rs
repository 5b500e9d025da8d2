//! A VM whose lock this command holds: the one owner of its life.
//!
//! Taking the lock also puts right what the last holder left undone. A command that fails takes the
//! same way out as one that was killed, since dropping the lock in a transient state recovers the VM.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use ramet_core::{Advice, Context, Error, ErrorKind, Id, Name, Result, failpoint, found};
use ramet_snapshot::PAGE;
use ramet_store::{Folder, MANIFEST, is_layer_file};
use ramet_vmm::api::Request;
use rustix::fs::OFlags;

use crate::group::{self, GroupIs};
use crate::helpers;
use crate::node::Node;
use crate::record::Record;
use crate::record_file::{self, Copies};
use crate::state::{Recovery, State, Transition};
use crate::vm::{self, OVERLAY, RECORD, Stored, UNSYNCED, Vm};
use crate::vmm::REQUEST_TIMEOUT;

#[derive(Debug)]
pub struct LockedVm<'n> {
    pub node: &'n Node,
    vm: Vm,
    /// Whether a VMM has been seen in it, which proves that the record's cgroup is its own.
    had_vmm: bool,
    is_removed: bool,
}

/// The VM as it is now, put right if it needs that. Does not wait for a command that is working on it.
pub fn look(node: &Node, name: &Name) -> Result<Vm> {
    let folder = match Vm::read(name, vm::open_folder(&node.home, name)?)? {
        Stored::Vm(vm) if needed_repair(node, &vm)?.is_none() => return Ok(*vm),
        Stored::Vm(vm) => vm.folder,
        Stored::NeverWritten(folder) => folder,
    };
    if folder.try_lock().cannot(format_args!("lock VM {name}"))? {
        LockedVm::recover(node, name, folder)?;
    }
    Vm::peek(&node.home, name)
}

/// What is wrong with a VM, if its lock is free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Repair {
    State(Recovery),
    Helpers,
}

pub fn needed_repair(node: &Node, vm: &Vm) -> Result<Option<Repair>> {
    if let Some(id) = vm.record.group
        && group::state_of(&node.store.temporary, id)? == GroupIs::Abandoned
    {
        return Ok(Some(Repair::State(Recovery::Remove)));
    }
    if let Some(recovery) = vm.recovery()? {
        return Ok(Some(Repair::State(recovery)));
    }
    Ok((!helpers::missing(vm).is_empty()).then_some(Repair::Helpers))
}

impl<'n> LockedVm<'n> {
    pub fn lock(node: &'n Node, name: &Name) -> Result<Self> {
        let folder = vm::open_folder(&node.home, name)?;
        if !folder.lock().cannot(format_args!("lock VM {name}"))? {
            return Err(vm::missing(name));
        }
        Self::recover(node, name, folder)?.ok_or_else(|| vm::missing(name))
    }

    /// For the owner of a throwaway VM, which recovery would remove before it had seen why it ended.
    pub fn lock_as_is(node: &'n Node, name: &Name) -> Result<Self> {
        let vm = Vm::peek(&node.home, name)?;
        if !vm.folder.lock().cannot(format_args!("lock VM {name}"))? {
            return Err(vm::missing(name));
        }
        Ok(Self::adopt(node, vm))
    }

    /// For a caller that has locked the VM's folder itself. Nothing is put right.
    pub fn adopt(node: &'n Node, vm: Vm) -> Self {
        Self { node, vm, had_vmm: false, is_removed: false }
    }

    /// Takes a name for a new VM. Its folder appears with its record in it, so a folder that has no
    /// record is never one that Ramet left behind.
    pub fn create(node: &'n Node, name: &Name, record: Record) -> Result<Self> {
        let folder = node.store.temporary.claim(Id::random())?;
        let vm = Vm { name: name.clone(), folder, record, copies: Copies::Equal };
        let mut this = Self::adopt(node, vm);
        let action = || format!("create VM {name}");
        this.store_record()?;
        this.folder.link_as(RECORD, UNSYNCED).cannot(action())?;
        let path = vm::folder_path(&node.home, name);
        loop {
            match this.folder.move_to(path.clone()) {
                Ok(()) => break,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    check_name_is_free(node, name)?;
                }
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound
                        && !node.home.join("vms").exists() =>
                {
                    std::fs::create_dir_all(node.home.join("vms")).cannot(action())?;
                }
                Err(error) => return Err(error).cannot(action()),
            }
        }
        failpoint("recorded-creating");
        Ok(this)
    }

    /// `folder` is locked. Returns nothing if recovery removed the VM.
    pub fn recover(node: &'n Node, name: &Name, folder: Folder) -> Result<Option<Self>> {
        let mut this = match Vm::read(name, folder)? {
            Stored::Vm(vm) => Self::adopt(node, *vm),
            Stored::NeverWritten(folder) => return remove_folder(node, &folder).map(|()| None),
        };
        this.repair()?;
        Ok((!this.is_removed).then_some(this))
    }

    /// Gives up the lock, and keeps the folder open.
    pub fn unlock(self) -> Result<Vm> {
        let folder = self.folder.reopen().cannot(format_args!("open VM {}", self.name))?;
        Ok(Vm { name: self.name.clone(), folder, record: self.record.clone(), copies: self.copies })
    }

    /// Moves to the next state, and stores the record.
    pub fn transition(&mut self, transition: Transition) -> Result<()> {
        let before = self.record.state;
        let after = before.after(transition).ok_or_else(|| {
            let why =
                format_args!("VM {} is {before}, which does not allow {transition:?}", self.name);
            Error::new(ErrorKind::WrongState, why)
        })?;
        tracing::debug!(vm = %self.name, from = %before, to = %after, "{transition:?}");
        self.record.state = after;
        let stored = self.store_record();
        if stored.is_err() {
            self.record.state = before;
        }
        failpoint(format_args!("recorded-{after}"));
        stored
    }

    /// Stores a change to the record that leaves its state as it is.
    pub fn store_record(&mut self) -> Result<()> {
        let mut write = || {
            record_file::write(
                &self.vm.folder.writable(RECORD, OFlags::empty())?,
                &mut self.vm.record,
            )
        };
        write().cannot(format_args!("write the record of {}", self.name))?;
        self.copies = Copies::Equal;
        Ok(())
    }

    /// Makes the record and `files` last through a power cut.
    pub fn sync(&self, files: impl IntoIterator<Item = String>) -> Result<()> {
        let sync = || {
            self.folder.sync_files(files.into_iter().chain([RECORD.into()]))?;
            self.folder.remove_file(UNSYNCED)?;
            self.folder.as_file().sync_all()?;
            File::open(self.folder.path.parent().expect("it is in the home folder"))?.sync_all()
        };
        sync().cannot("sync a VM's files")
    }

    /// Like [`Self::sync`], for a VM that has a disk to find after a power cut.
    pub fn sync_if_lasting(&self, files: impl IntoIterator<Item = String>) -> Result<()> {
        if self.record.has_lasting_disk() { self.sync(files) } else { Ok(()) }
    }

    /// Ends its VMM if it has one, gives back what only a running VM needs, and makes `transition`.
    pub fn end_vmm(&mut self, transition: Transition, reason: Option<String>) -> Result<()> {
        self.kill_vmm()?;
        self.record.reason = reason;
        if transition == Transition::Stopped {
            self.record.parent = None;
            self.record.overlay_bytes = self.durable_overlay_bytes();
        }
        self.transition(transition)?;
        if self.folder.contains(UNSYNCED).unwrap_or(false) {
            self.sync([])?;
        }
        self.prune()
    }

    /// Kills its VMM if it has one, and removes its cgroup.
    pub fn kill_vmm(&mut self) -> Result<()> {
        self.had_vmm |= self.vmm().kill_and_wait()?;
        failpoint("vmm-killed");
        match &self.record.cgroup {
            // The record of a copied home folder names the cgroup of the original's VM.
            Ok(cgroup) if self.had_vmm || cgroup.hierarchy.belongs_to(&self.node.home) => {
                Ok(cgroup.remove()?)
            }
            _ => Ok(()),
        }
    }

    /// Removes the files that the record no longer names.
    pub fn prune(&self) -> Result<()> {
        let needed = self.record.layer_names();
        let is_hibernated = self.record.state == State::Hibernated;
        let is_stale = |name: &String| {
            if name == MANIFEST || (is_layer_file(name) && name.ends_with(".flat")) {
                !is_hibernated
            } else {
                is_layer_file(name) && !needed.contains(name)
            }
        };
        let mut stale = self.folder.names().cannot("list a VM's files")?;
        stale.retain(is_stale);
        // An older record on disk may still name them.
        if !stale.is_empty() {
            self.sync_if_lasting([])?;
        }
        stale.iter().try_for_each(|name| self.folder.remove_file(name)).cannot("remove a VM's file")
    }

    /// Lets its VMM leave a hint, and then removes the VM.
    pub fn remove(&mut self) -> Result<()> {
        self.had_vmm |= self.vmm().ask_to_end()?;
        self.kill_and_remove()
    }

    /// Removes only the folder. The caller sees to the VMM and the cgroup.
    pub fn remove_folder(&mut self) -> Result<()> {
        self.is_removed = true;
        remove_folder(self.node, &self.folder)
    }

    fn kill_and_remove(&mut self) -> Result<()> {
        self.kill_vmm()?;
        self.remove_folder()
    }

    fn repair(&mut self) -> Result<()> {
        match needed_repair(self.node, self)? {
            Some(Repair::State(recovery)) => self.recover_state(recovery)?,
            Some(Repair::Helpers) => self.restart_helpers(),
            // Otherwise damage to the newer copy would bring back the older one.
            None if self.copies == Copies::OneIsOlder && self.is_ours_to_write() => {
                self.store_record()?;
            }
            None => {}
        }
        if let Some(id) = self.record.group
            && group::state_of(&self.node.store.temporary, id)? == GroupIs::Committed
        {
            self.record.group = None;
        }
        Ok(())
    }

    /// An earlier release can go on using its VMs, for as long as this one has changed nothing.
    fn is_ours_to_write(&self) -> bool {
        self.record.vmm_version == ramet_protocol::ipc::VERSION
    }

    fn recover_state(&mut self, recovery: Recovery) -> Result<()> {
        tracing::debug!(vm = %self.name, state = %self.record.state, ?recovery, "recovering");
        match recovery {
            Recovery::Remove => self.kill_and_remove(),
            Recovery::EndVmm(transition) => {
                let reason = (transition == Transition::Stopped).then(|| self.why_vmm_ended());
                self.end_vmm(transition, reason)
            }
            Recovery::CancelHibernation if self.record.was_paused => {
                self.transition(Transition::Pause)
            }
            Recovery::CancelHibernation => {
                self.vmm().ask::<()>(&Request::Resume, REQUEST_TIMEOUT)?;
                self.transition(Transition::Resume)
            }
        }
    }

    /// A VM is worth more than its network, so a failure stops no command.
    fn restart_helpers(&mut self) {
        let missing = helpers::missing(self);
        let started =
            helpers::start(self.node.runtime.as_ref(), &mut self.vm, &missing, Duration::ZERO);
        if let Err(error) = started.and(self.store_record()) {
            tracing::warn!("{error}; {} is running without it", self.name);
        }
    }

    /// The length of an overlay that has a bitmap, once that length is sure to last.
    fn durable_overlay_bytes(&self) -> Option<u64> {
        let overlay = self.folder.read_only(OVERLAY).ok()?;
        let length = overlay.metadata().ok()?.len();
        let has_bitmap = length > self.record.spec.disk_pages() * PAGE;
        (has_bitmap && overlay.sync_data().is_ok()).then_some(length)
    }
}

impl Deref for LockedVm<'_> {
    type Target = Vm;

    fn deref(&self) -> &Vm {
        &self.vm
    }
}

impl DerefMut for LockedVm<'_> {
    fn deref_mut(&mut self) -> &mut Vm {
        &mut self.vm
    }
}

impl Drop for LockedVm<'_> {
    fn drop(&mut self) {
        if !self.is_removed
            && self.record.state.is_transient()
            && let Err(error) = self.repair()
        {
            tracing::debug!(vm = %self.name, "left for the next command to recover: {error}");
        }
    }
}

/// Waits for whoever is working on the VM that has this name, and recovers it, which may remove it.
fn check_name_is_free(node: &Node, name: &Name) -> Result<()> {
    match LockedVm::lock(node, name) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        _ => Err(Error::new(ErrorKind::Taken, format_args!("VM {name} already exists"))
            .advise(Advice::RenameOrRemove(name.to_string()))),
    }
}

/// Once the folder has been moved aside the VM is gone, and `gc` finishes if this command dies.
pub fn remove_folder(node: &Node, folder: &Folder) -> Result<()> {
    let aside = node.store.temporary.set_aside(&folder.path).cannot("remove a VM's folder")?;
    failpoint("record-removed");
    found(std::fs::remove_dir_all(aside)).map(drop).cannot("remove a VM's folder")
}
