//! Cold boots: of a new VM, and of a stopped one from its disk.

use ramet_core::{Error, Result};
use ramet_protocol::ipc::Fd;
use ramet_store::{BootFiles, GuestKind, Spec};
use ramet_vmm::api::Start;
use ramet_vmm::stopwatch::Stopwatch;

use crate::info::VmInfo;
use crate::launch::{Launched, launch};
use crate::locked::LockedVm;
use crate::node::Node;
use crate::options::{Grants, NewVm};
use crate::record::Record;
use crate::state::{Action, Lifetime, Transition};
use crate::survey::check_files;
use crate::vm::damaged;

pub fn boot(node: &Node, new: NewVm, lifetime: Lifetime) -> Result<Launched<'_>> {
    let NewVm { name, spec, disk, grants } = new;
    let watch = Stopwatch::start();
    let platform = node.kvm()?.cpu.platform(spec.cpu_model);
    spec.layout.check_reach(platform.address_bits).map_err(Error::invalid)?;
    let start = open_boot_files(node, &spec)?;
    let mut record = Record::new(spec, platform, lifetime);
    node.grant(&mut record, grants)?;
    let disk = disk.map(|disk| node.store.disk(&disk)).transpose()?;
    if let Some((_, layers)) = &disk {
        record.disk = layers.clone();
    }
    let vm = LockedVm::create(node, &name, record)?;
    if let Some((folder, layers)) = disk {
        vm.folder.link_layers(&folder, layers.file_names())?;
    }
    launch(vm, start, watch)
}

/// `stock` takes the place of the boot files of a VM that booted the stock kernel.
pub fn start(mut vm: LockedVm, stock: Option<BootFiles>, grants: Grants) -> Result<VmInfo> {
    let watch = Stopwatch::start();
    let node = vm.node;
    vm.permit(Action::Start)?;
    check_files(node, &vm).map_err(|cause| damaged(&vm.name, cause))?;
    let record = &mut vm.record;
    if let Some(stock) = stock.filter(|_| record.spec.boot.stock) {
        record.spec.boot = stock;
        if let GuestKind::Linux(linux) = &mut record.spec.guest {
            linux.protocol = ramet_protocol::VERSION;
        }
    }
    let start = open_boot_files(node, &record.spec)?;
    record.platform = node.kvm()?.cpu.platform(record.spec.cpu_model);
    record.restored_from = None;
    record.parent = None;
    record.restore = None;
    node.grant(record, grants)?;
    vm.transition(Transition::BeginStarting)?;
    launch(vm, start, watch)?.vm.info()
}

fn open_boot_files(node: &Node, spec: &Spec) -> Result<Start> {
    let files = &spec.boot;
    let open = |name| node.store.boot_files.open(name).map(Fd::new);
    Ok(Start::Boot {
        kernel: open(&files.kernel)?,
        initrd: files.initrd.as_ref().map(open).transpose()?,
        cmdline: files.cmdline.clone(),
        cpu_model: spec.cpu_model,
    })
}
