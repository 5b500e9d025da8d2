//! Cold boots: of a new VM, and of a stopped one from its disk.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use ramet_devices::Disk;
use ramet_hypervisor::Platform;
use ramet_snapshot::{Section, Sections};
use ramet_vmm::api::{Fd, Start};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::Local;
use super::cgroup::Parent;
use super::launch::Stopwatch;
use super::store::{BootFiles, Folder, Layers, Spec, Staging, write_manifest};
use super::vm::{OVERLAY, Record, Vm};
use crate::error::Context;
use crate::name::Id;
use crate::state::Action;
use crate::{Error, Grants, Name, Result, State, VmInfo};

/// The disk that VMs of one image boot from.
#[derive(Serialize, Deserialize)]
struct ImageDisk(Layers);

impl Section for ImageDisk {
    const KIND: &'static str = "image-disk";
    const VERSION: u32 = 1;
}

/// A VM to boot.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewVm {
    pub name: Name,
    pub spec: Spec,
    /// The image disk of a Linux VM.
    pub disk: Option<Name>,
    pub grants: Grants,
}

impl Local {
    pub fn boot(&self, new: NewVm) -> Result<VmInfo> {
        self.boot_as(new, false)?.0.info()
    }

    /// The VM ends with the returned socket.
    pub fn boot_throwaway(&self, new: NewVm) -> Result<UnixStream> {
        Ok(self.boot_as(new, true)?.1)
    }

    fn boot_as(
        &self,
        NewVm { name, spec, disk, grants }: NewVm,
        throwaway: bool,
    ) -> Result<(Vm, UnixStream)> {
        let watch = Stopwatch::start();
        spec.layout.check_reach(self.facts()?.platform.address_bits).map_err(Error::invalid)?;
        let start = self.boot_files(&spec.boot)?;
        let mut record =
            self.new_record(spec, self.facts()?.platform.clone(), grants, throwaway)?;
        let disk = disk.map(|disk| self.disks.open(&disk)).transpose()?;
        if let Some((_, sections)) = &disk {
            record.disk = sections.get::<ImageDisk>().cannot("use the image's disk")?.0;
        }
        let vm = Vm::reserve(&self.config.home, &name, record)?;
        disk.into_iter().try_for_each(|(folder, _)| vm.record.disk.link(&folder, &vm.folder))?;
        let (vm, lifeline) = self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?;
        vm.sync_if_lasting([])?;
        Ok((vm, lifeline))
    }

    /// `stock` takes the place of the files of a VM that booted the stock kernel.
    pub fn start(&self, name: Name, stock: Option<BootFiles>, grants: Grants) -> Result<VmInfo> {
        let (watch, mut vm) = (Stopwatch::start(), self.lock(&name)?);
        vm.permit(Action::Start)?;
        let record = vm.record_mut();
        if let Some(stock) = stock.filter(|_| record.spec.boot.stock) {
            record.spec.boot = stock;
            record.spec.linux.iter_mut().for_each(|linux| linux.protocol = ramet_protocol::VERSION);
        }
        let start = self.boot_files(&record.spec.boot)?;
        record.platform = self.facts()?.platform.clone();
        (record.origin, record.parent, record.restore) = (None, None, None);
        self.regrant(record, grants)?;
        vm.enter(State::Starting)?;
        self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?.0.info()
    }

    pub(super) fn new_record(
        &self,
        spec: Spec,
        platform: Platform,
        grants: Grants,
        throwaway: bool,
    ) -> Result<Record> {
        let mut record = Record {
            serial: 0,
            id: Id::random(),
            state: State::Creating,
            reason: None,
            throwaway,
            created: SystemTime::now(),
            spec,
            platform,
            grants: Grants::default(),
            cgroup: Err(String::new()),
            api: 0,
            landlock: false,
            disk: Layers::default(),
            origin: None,
            parent: None,
            generation: Id::random(),
            restore: None,
            timings: Vec::new(),
            ports: Vec::new(),
        };
        self.regrant(&mut record, grants)?;
        Ok(record)
    }

    /// Prepares a record for a new VMM on this host as it is now.
    pub(super) fn regrant(&self, record: &mut Record, grants: Grants) -> Result<()> {
        record.grants = grants.or(record.grants.clone());
        record.grants.cpu.policy(record.spec.vcpus)?;
        if record.spec.linux.is_none()
            && (record.grants.network.is_some() || !record.grants.ports.is_empty())
        {
            return Err(Error::invalid(
                "a bare VM has no network; leave out --net, --allow and -p",
            ));
        }
        record.ports.clear();
        record.cgroup = Parent::find(&self.config).map(|parent| parent.leaf(record.id));
        record.api = ramet_vmm::api::VERSION;
        Ok(())
    }

    fn boot_files(&self, files: &BootFiles) -> Result<Start> {
        let open = |name: &Name| {
            let file = std::fs::File::open(self.blob_path(name));
            file.map(Fd::new)
                .cannot("find the kernel that this VM booted, which archives do not carry")
        };
        let initrd = files.initrd.as_ref().map(open).transpose()?;
        Ok(Start::Boot { kernel: open(&files.kernel)?, initrd, cmdline: files.cmdline.clone() })
    }

    /// Marks the blob as wanted, so that `gc` leaves it until a VM names it.
    pub fn has_blob(&self, name: Name) -> Result<bool> {
        let touch = |file: std::fs::File| file.set_modified(SystemTime::now());
        Ok(std::fs::File::open(self.blob_path(&name)).and_then(touch).is_ok())
    }

    pub fn put_blob(&self, name: Name, size: u64, input: &mut dyn Read) -> Result<()> {
        let mut put = || {
            std::fs::create_dir_all(self.config.home.join("blobs"))?;
            let folder = Folder::open(self.config.home.join("blobs"))?;
            let mut file = folder.scratch()?;
            if std::io::copy(&mut input.take(size), &mut file)? != size {
                return Err(std::io::ErrorKind::UnexpectedEof.into());
            }
            file.sync_all()?;
            folder.adopt(&file, name.as_str())
        };
        put().cannot("store the kernel")
    }

    pub(super) fn blob_path(&self, name: &Name) -> std::path::PathBuf {
        self.config.home.join("blobs").join(name.as_str())
    }

    /// Removes the disks and templates whose names were made with this `kind`.
    pub fn remove_family(&self, kind: String) -> Result<()> {
        for shelf in [&self.snapshots, &self.disks] {
            let names = shelf
                .names()?
                .into_iter()
                .filter(|name| name.as_str().starts_with(&format!("_{kind}-")));
            super::survey::still_there(names.map(|name| shelf.remove(&name)))?;
        }
        Ok(())
    }

    pub fn has_disk(&self, name: Name) -> Result<bool> {
        Ok(self.disks.contains(&name))
    }

    /// Makes an image disk from a page stream.
    pub fn put_disk(&self, name: Name, pages: u64, input: &mut dyn Read) -> Result<()> {
        self.publish_disk(Staging::new(&self.config.home)?, Layers::default(), &name, pages, input)
    }

    /// Shuts a VM down, and makes an image disk of what it leaves.
    pub fn seal_disk(&self, vm: Name, name: Name) -> Result<()> {
        let vm = self.lock(&vm)?;
        let pages = vm.record.spec.linux.as_ref().map_or(0, |linux| linux.disk_pages);
        if !super::lifecycle::shut_down(&vm, super::vm::PATIENCE * 10)? {
            return Err(Error::failed("the VM that unpacked the image did not shut down"));
        }
        let (staging, layers) = (Staging::new(&self.config.home)?, vm.record.disk.clone());
        layers.link(&vm.folder, &staging.0)?;
        let overlay = vm.folder.writable(OVERLAY, OFlags::empty()).cannot("open the disk")?;
        let mut disk =
            Disk::open(Default::default(), overlay, pages, false).cannot("open the disk")?;
        let (mut reader, writer) = std::io::pipe().cannot("make a pipe")?;
        std::thread::scope(|scope| {
            // If this fails, the stream is cut short, which the reader reports.
            scope.spawn(move || disk.capture(false, std::io::BufWriter::new(writer)));
            let published = self.publish_disk(staging, layers, &name, pages, &mut reader);
            drop(reader);
            published
        })
    }

    fn publish_disk(
        &self,
        staging: Staging,
        mut layers: Layers,
        name: &Name,
        pages: u64,
        input: &mut dyn Read,
    ) -> Result<()> {
        layers.add_changes(&staging.0, pages, std::io::BufReader::new(input))?;
        let mut sections = Sections::default();
        sections.put(&ImageDisk(layers));
        write_manifest(&staging.0, &sections)?;
        self.disks.publish(&staging, name, true)
    }
}
