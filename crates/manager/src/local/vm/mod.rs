//! One VM's folder, and its lock. Taking the lock also puts right what the last holder left undone.

mod record;
mod seen;
mod vmm;

use std::path::Path;
use std::time::Duration;

use ramet_vmm::api::Request;
pub use record::{Ancestor, Record};
use rustix::fs::OFlags;
pub use seen::Seen;
pub use vmm::{Process, Vmm};

use super::cgroup::Leaf;
use super::failpoint;
use super::store::{Folder, MANIFEST};
use crate::error::{Context, found};

use crate::state::Recovery;
use crate::{Error, ErrorKind, Name, Result, State};

const RECORD: &str = "record";
pub const STATUS: &str = "status";
pub const SOCKET: &str = "socket";
pub const LOG: &str = "log";
pub const OVERLAY: &str = "disk";
/// For requests that wait for the guest to freeze, and no more.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A VM whose lock we hold. If it is dropped in a passing state, it is recovered at once.
#[derive(Debug)]
pub struct Vm(Seen);

impl Vm {
    pub fn lock(home: &Path, name: &Name) -> Result<Self> {
        let folder = open_folder(home, name)?;
        let there = folder.lock().cannot(format_args!("lock VM {name}"))?;
        let vm = if there { Self::recovered(name, folder)? } else { None };
        vm.ok_or_else(|| missing(name))
    }

    /// For the owner of a throwaway VM, which recovery would remove before it had seen why.
    pub fn lock_as_is(home: &Path, name: &Name) -> Result<Option<Self>> {
        let Some(seen) = Seen::peek(home, name)? else { return Ok(None) };
        Ok(seen.folder.lock().cannot("lock a VM")?.then_some(Self(seen)))
    }

    /// Takes a name for a VM that is being created.
    pub fn reserve(home: &Path, name: &Name, record: Record) -> Result<Self> {
        loop {
            let folder =
                Folder::claim(path_of(home, name)).cannot(format_args!("create VM {name}"))?;
            if folder.names().cannot("list a VM's files")?.is_empty() {
                let mut vm = Self(Seen { name: name.clone(), folder, record });
                return vm.enter(State::Creating).map(|()| vm);
            }
            if Self::recovered(name, folder)?.is_some() {
                let advice = format!("choose another name, or `ramet rm -f {name}`");
                return Err(Error::new(
                    ErrorKind::Taken,
                    format_args!("VM {name} already exists; {advice}"),
                ));
            }
        }
    }

    /// Gives up the lock, and keeps the folder open.
    pub fn release(self) -> Result<Seen> {
        let folder = self.folder.reopen().cannot(format_args!("open VM {}", self.name))?;
        Ok(Seen { name: self.name.clone(), folder, record: self.record.clone() })
    }

    pub fn record_file(&self) -> std::io::Result<std::fs::File> {
        self.folder.writable(RECORD, OFlags::empty())
    }

    /// Stores the record, in this state.
    pub fn enter(&mut self, state: State) -> Result<()> {
        let (file, Seen { name, record, .. }) =
            (self.record_file().map_err(Into::into), &mut self.0);
        let before = std::mem::replace(&mut record.state, state);
        let written =
            file.and_then(|file| record.write(&file)).inspect_err(|_| record.state = before);
        failpoint(&format!("recorded-{state}"));
        written.cannot(format_args!("write the record of {name}"))
    }

    /// Makes the record and `files` last through a power cut.
    pub fn sync(&self, files: impl IntoIterator<Item = String>) -> Result<()> {
        let above = self.folder.path.parent().expect("it is in the home folder");
        let sync = self.folder.sync(files.into_iter().chain([RECORD.into()]));
        sync.and_then(|()| std::fs::File::open(above)?.sync_all()).cannot("sync a VM's files")
    }

    /// Like [`Self::sync`], for a VM that has a disk to find after a power cut.
    pub fn sync_if_lasting(&self, files: impl IntoIterator<Item = String>) -> Result<()> {
        let lasting = self.record.spec.linux.is_some() && !self.record.throwaway;
        if lasting { self.sync(files) } else { Ok(()) }
    }

    /// Ends its VMM if it has one, and gives back what only a running VM needs.
    pub fn settle(&mut self, state: State, reason: Option<String>) -> Result<()> {
        self.vmm().kill_and_wait()?;
        failpoint("vmm-killed");
        self.record.cgroup.iter().try_for_each(Leaf::remove)?;
        let record = &mut self.record;
        record.reason = reason;
        if state == State::Stopped {
            record.parent = None;
        }
        self.enter(state)?;
        self.prune()
    }

    /// Drops the files that the record no longer names.
    pub fn prune(&self) -> Result<()> {
        let needed = self.record.layer_names();
        let stale = |name: &&String| match name.rsplit_once('.') {
            Some((_, "layer")) => !needed.contains(name),
            Some((_, "flat")) => self.record.state != State::Hibernated,
            _ => *name == MANIFEST && self.record.state != State::Hibernated,
        };
        let names = self.folder.names().cannot("list a VM's files")?;
        let stale: Vec<_> = names.iter().filter(stale).collect();
        // An older record on disk may still name them.
        if !stale.is_empty() {
            self.sync_if_lasting([])?;
        }
        stale
            .into_iter()
            .try_for_each(|name| self.folder.remove_file(name))
            .cannot("remove a VM's file")
    }

    pub fn destroy(&mut self) -> Result<()> {
        self.vmm().kill_and_wait()?;
        failpoint("vmm-killed");
        self.record.cgroup.iter().try_for_each(Leaf::remove)?;
        self.remove_folder()
    }

    /// Without its record the VM is gone, and the rest is for any command to sweep up.
    pub fn remove_folder(&mut self) -> Result<()> {
        self.folder.remove_file(RECORD).cannot("remove a VM's record")?;
        (self.0.record.state, self.0.record.throwaway) = (State::Stopped, false);
        failpoint("record-removed");
        std::fs::remove_dir_all(&self.folder.path).cannot("remove a VM's folder")
    }

    /// `folder` is locked. Returns nothing if recovery removed the VM.
    pub fn recovered(name: &Name, folder: Folder) -> Result<Option<Self>> {
        let Some(record) = read_record(&folder)? else {
            Vmm(&folder).kill_and_wait()?;
            return std::fs::remove_dir_all(&folder.path)
                .cannot("remove a VM's folder")
                .map(|()| None);
        };
        let mut vm = Self(Seen { name: name.clone(), folder, record });
        Ok(vm.recover()?.then_some(vm))
    }

    /// Returns whether the VM still exists.
    fn recover(&mut self) -> Result<bool> {
        let Record { state, throwaway, .. } = self.record;
        match state.recovery(throwaway, self.vmm().pid()?.is_some()) {
            None => {}
            Some(Recovery::Reclaim) => return self.destroy().map(|()| false),
            Some(Recovery::Settle(next)) => {
                let reason = (next == State::Stopped).then(|| self.vmm().why_gone());
                self.settle(next, reason)?;
            }
            Some(Recovery::Resume) => {
                self.vmm().ask::<()>(&Request::Resume, PATIENCE)?;
                self.enter(State::Running)?;
            }
        }
        Ok(true)
    }
}

impl std::ops::Deref for Vm {
    type Target = Seen;

    fn deref(&self) -> &Seen {
        &self.0
    }
}

impl std::ops::DerefMut for Vm {
    fn deref_mut(&mut self) -> &mut Seen {
        &mut self.0
    }
}

impl Drop for Vm {
    /// A command that fails takes the same way out as one that was killed.
    fn drop(&mut self) {
        if self.record.state.is_passing() {
            _ = self.recover();
        }
    }
}

fn path_of(home: &Path, name: &Name) -> std::path::PathBuf {
    home.join("vms").join(name.as_str())
}

pub fn open_folder(home: &Path, name: &Name) -> Result<Folder> {
    let folder = found(Folder::open(path_of(home, name))).cannot(format_args!("open VM {name}"))?;
    folder.ok_or_else(|| missing(name))
}

fn read_record(folder: &Folder) -> Result<Option<Record>> {
    let read = || found(folder.read_only(RECORD))?.map_or(Ok(None), |file| Record::read(&file));
    read().cannot(format_args!("read {}/{RECORD}", folder.path.display()))
}

fn missing(name: &Name) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format_args!("there is no VM named {name}; `ramet ls` lists them"),
    )
}
