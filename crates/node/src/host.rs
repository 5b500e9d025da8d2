//! All that can be asked of a machine that runs VMs, and how this machine does it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_core::{Context, Id, Name, Result};
use ramet_memory::RestoreMode;
use ramet_store::archive::{self, Export, Import};
use ramet_store::{IfTaken, sweep};

use crate::info::{Check, Ending, SnapshotInfo, VmInfo};
use crate::locked::{LockedVm, look};
use crate::node::Node;
use crate::options::{
    Artifact, CloneSource, Clones, Endpoint, FirstRequest, NewVm, Operation, Product, Removal,
    RestoreOptions, Started, Teardown,
};
use crate::state::Lifetime;
use crate::{boot, build, capture, clone, doctor, gc, lifecycle, survey};

/// This machine, or the emulated one. Calls name no path: their arguments are plain data, and files
/// cross as streams.
pub trait Host: std::fmt::Debug + Send + Sync {
    fn boot(&self, new: NewVm) -> Result<VmInfo>;
    /// Starts all of the clones, or none.
    fn start_clones(
        &self,
        source: CloneSource,
        clones: Clones,
        options: RestoreOptions,
    ) -> Result<Vec<VmInfo>>;
    /// Starts a throwaway clone.
    fn run(&self, snapshot: &Name, options: RestoreOptions, first: FirstRequest)
    -> Result<Started>;
    fn change(&self, vm: &Name, operation: Operation) -> Result<VmInfo>;
    /// Returns false if a Linux guest had to be killed.
    fn stop(&self, vm: &Name, timeout: Duration) -> Result<bool>;
    fn remove(&self, vm: &Name, removal: Removal) -> Result<()>;
    /// Removes a throwaway clone.
    fn discard(&self, vm: &Name, teardown: Teardown) -> Result<Ending>;
    fn list(&self) -> Result<Vec<VmInfo>>;
    fn inspect(&self, vm: &Name) -> Result<VmInfo>;
    fn connect(&self, vm: &Name, endpoint: Endpoint) -> Result<UnixStream>;
    fn logs(&self, vm: &Name, output: &mut dyn Write) -> Result<()>;

    fn save(&self, vm: &Name, snapshot: &Name, if_taken: IfTaken) -> Result<SnapshotInfo>;
    fn snapshots(&self) -> Result<Vec<SnapshotInfo>>;
    fn inspect_snapshot(&self, snapshot: &Name) -> Result<SnapshotInfo>;
    fn verify_snapshot(&self, snapshot: &Name) -> Result<()>;
    fn remove_snapshot(&self, snapshot: &Name) -> Result<()>;
    fn pin_snapshot(&self, snapshot: &Name, holder: &Name) -> Result<Name>;
    fn pins(&self, holder: &Name) -> Result<Vec<Name>>;
    fn export(&self, snapshot: &Name, what: Export, output: &mut dyn Write) -> Result<()>;
    fn import(
        &self,
        snapshot: &Name,
        if_taken: IfTaken,
        form: Import,
        input: &mut dyn Read,
    ) -> Result<SnapshotInfo>;
    /// Refuses now what the import would refuse at its end. Otherwise returns, for each of `layers`,
    /// a snapshot that has it already.
    fn plan_import(
        &self,
        snapshot: &Name,
        if_taken: IfTaken,
        layers: Vec<Id>,
    ) -> Result<Vec<Option<Name>>>;

    /// False too for one that is damaged, or that this host's CPU can no longer run.
    fn has(&self, artifact: Artifact) -> Result<bool>;
    fn put_boot_file(&self, name: &Name, size: u64, input: &mut dyn Read) -> Result<()>;
    /// Stores a disk of `pages` pages from a page stream.
    fn put_disk(&self, name: &Name, pages: u64, input: &mut dyn Read) -> Result<()>;
    /// Boots a VM, lets `prepare` work in it, and makes `product` of it.
    fn build(
        &self,
        new: NewVm,
        product: Product,
        prepare: &mut dyn FnMut(&Name) -> Result<()>,
    ) -> Result<()>;
    /// Removes the disks and templates whose names were made with this `kind`.
    fn remove_products(&self, kind: &str) -> Result<()>;

    /// `current_initrd` stands for this build's kernel and agent, where those are known.
    fn gc(&self, mode: sweep::Mode, current_initrd: Option<Name>) -> Result<Vec<String>>;
    fn doctor(&self) -> Result<Vec<Check>>;
    fn free_disk_bytes(&self) -> Result<u64>;
}

impl Host for Node {
    fn boot(&self, new: NewVm) -> Result<VmInfo> {
        boot::boot(self, new, Lifetime::Lasting)?.vm.info()
    }

    fn start_clones(
        &self,
        source: CloneSource,
        clones: Clones,
        options: RestoreOptions,
    ) -> Result<Vec<VmInfo>> {
        match source {
            CloneSource::Snapshot(snapshot) => clone::clone(self, &snapshot, clones, options),
            CloneSource::Vm(vm) => clone::fork(self, &vm, clones, options),
        }
    }

    fn run(
        &self,
        snapshot: &Name,
        options: RestoreOptions,
        first: FirstRequest,
    ) -> Result<Started> {
        clone::run(self, snapshot, options, first)
    }

    fn change(&self, vm: &Name, operation: Operation) -> Result<VmInfo> {
        lifecycle::change(self, vm, operation)
    }

    fn stop(&self, vm: &Name, timeout: Duration) -> Result<bool> {
        lifecycle::stop(self, vm, timeout)
    }

    fn remove(&self, vm: &Name, removal: Removal) -> Result<()> {
        lifecycle::remove(self, vm, removal)
    }

    fn discard(&self, vm: &Name, teardown: Teardown) -> Result<Ending> {
        lifecycle::discard(self, vm, teardown)
    }

    fn list(&self) -> Result<Vec<VmInfo>> {
        survey::list(self)
    }

    fn inspect(&self, vm: &Name) -> Result<VmInfo> {
        survey::inspect(self, vm)
    }

    fn connect(&self, vm: &Name, endpoint: Endpoint) -> Result<UnixStream> {
        lifecycle::connect(self, vm, endpoint)
    }

    fn logs(&self, vm: &Name, output: &mut dyn Write) -> Result<()> {
        look(self, vm)?.copy_logs(output).cannot(format_args!("copy the log of {vm}"))
    }

    fn save(&self, vm: &Name, snapshot: &Name, if_taken: IfTaken) -> Result<SnapshotInfo> {
        capture::save(LockedVm::lock(self, vm)?, snapshot, if_taken)?;
        self.inspect_snapshot(snapshot)
    }

    fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        survey::list_snapshots(self)
    }

    fn inspect_snapshot(&self, snapshot: &Name) -> Result<SnapshotInfo> {
        survey::inspect_snapshot(self, snapshot)
    }

    fn verify_snapshot(&self, snapshot: &Name) -> Result<()> {
        Ok(self.store.snapshot(snapshot)?.verify()?)
    }

    fn remove_snapshot(&self, snapshot: &Name) -> Result<()> {
        Ok(self.store.snapshots.remove(snapshot)?)
    }

    fn pin_snapshot(&self, snapshot: &Name, holder: &Name) -> Result<Name> {
        Ok(self.store.pin_snapshot(snapshot, holder)?)
    }

    fn pins(&self, holder: &Name) -> Result<Vec<Name>> {
        Ok(self.store.pins(holder)?)
    }

    fn export(&self, snapshot: &Name, what: Export, output: &mut dyn Write) -> Result<()> {
        Ok(archive::export(&self.store, snapshot, what, output)?)
    }

    fn import(
        &self,
        snapshot: &Name,
        if_taken: IfTaken,
        form: Import,
        input: &mut dyn Read,
    ) -> Result<SnapshotInfo> {
        archive::import(&self.store, &self.kvm()?.cpu, snapshot, if_taken, form, input)?;
        self.inspect_snapshot(snapshot)
    }

    fn plan_import(
        &self,
        snapshot: &Name,
        if_taken: IfTaken,
        layers: Vec<Id>,
    ) -> Result<Vec<Option<Name>>> {
        self.store.snapshots.check_name(snapshot, if_taken)?;
        Ok(archive::find_holders(&self.store, &layers)?)
    }

    fn has(&self, artifact: Artifact) -> Result<bool> {
        Ok(match artifact {
            Artifact::BootFile(name) => self.store.boot_files.contains(&name),
            Artifact::Product(Product::Disk(name)) => self.store.has_disk(&name),
            Artifact::Product(Product::Template(name)) => {
                let Ok(template) = self.store.snapshot(&name) else { return Ok(false) };
                template.check_runs_on(&self.kvm()?.cpu).is_ok()
                    && template.check_indexes().is_ok()
                    && template.ram_files(RestoreMode::Mmap).is_ok()
            }
        })
    }

    fn put_boot_file(&self, name: &Name, size: u64, input: &mut dyn Read) -> Result<()> {
        Ok(self.store.boot_files.put(name, size, input)?)
    }

    fn put_disk(&self, name: &Name, pages: u64, input: &mut dyn Read) -> Result<()> {
        Ok(self.store.put_disk(name, None, pages, input)?)
    }

    fn build(
        &self,
        new: NewVm,
        product: Product,
        prepare: &mut dyn FnMut(&Name) -> Result<()>,
    ) -> Result<()> {
        build::build(self, new, &product, prepare)
    }

    fn remove_products(&self, kind: &str) -> Result<()> {
        Ok(self.store.remove_internal(kind)?)
    }

    fn gc(&self, mode: sweep::Mode, current_initrd: Option<Name>) -> Result<Vec<String>> {
        gc::gc(self, mode, current_initrd.as_ref())
    }

    fn doctor(&self) -> Result<Vec<Check>> {
        Ok(doctor::doctor(self))
    }

    fn free_disk_bytes(&self) -> Result<u64> {
        let home = std::fs::File::open(&self.home).cannot("open the home folder")?;
        Ok(ramet_devices::free_bytes(&home))
    }
}
