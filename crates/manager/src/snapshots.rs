//! The calls that make, check, move and remove snapshots.

use std::io::{Read, Write};

use crate::{Name, Ramet, Result, SnapshotInfo};

impl Ramet {
    /// Snapshots a VM, which keeps running. Once this returns, the snapshot lasts through a power cut.
    pub fn save(&self, vm: &Name, snapshot: &Name, replace: bool) -> Result<SnapshotInfo> {
        let _step = self.progress().step("saving the snapshot");
        self.host().save(vm.clone(), snapshot.clone(), replace)
    }

    /// All snapshots, by name.
    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.host().list_snapshots()
    }

    /// Keeps what `snapshot` is now under a hidden name, until that is removed.
    pub fn pin_snapshot(&self, snapshot: &Name, holder: &Name) -> Result<Name> {
        self.host().pin_snapshot(snapshot.clone(), holder.clone())
    }

    /// The hidden snapshots that were pinned for `holder`.
    pub fn pins(&self, holder: &Name) -> Result<Vec<Name>> {
        self.host().pins(holder.clone())
    }

    /// The room that is left where VMs and snapshots are stored.
    pub fn free_disk_bytes(&self) -> Result<u64> {
        self.host().free_disk_bytes()
    }

    /// Replaces all that a hibernated or stopped VM is granted once it runs again.
    pub fn set_grants(&self, vm: &Name, grants: crate::Grants) -> Result<()> {
        self.host().set_grants(vm.clone(), grants)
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
}
