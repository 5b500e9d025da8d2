//! Turns a launch message into a paused VM.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use ramet_devices::Disk;
use ramet_hypervisor::kvm::Kvm;
use ramet_memory::{GROWTH_STEP, Layout, Pager, Ram, RamTracker, Restore, RestoreMode, Restored};
use ramet_protocol::ipc::Fd;
use ramet_snapshot::{Chain, Layer, PAGE};
use rustix::event::EventfdFlags;

use super::mapped::MappedLayers;
use super::seccomp::{Role, filter_thread};
use super::vm::{RestoredFrom, Vm};
use super::{confine, status};
use crate::api::{Built, DiskFiles, Launch, LayerFile, Start};
use crate::error::Result;
use crate::machine::{Boot, Machine, Parts};
use crate::stopwatch::Stopwatch;

pub fn build(launch: Launch) -> Result<(Vm, Built)> {
    let Launch { kvm, two_level_paging, status, vcpus, layout, start, disk } = launch;
    let mut watch = Stopwatch::start();
    status::claim(status.take())?;
    let kvm = Kvm::new(kvm.take(), two_level_paging);

    let wakeup = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
    let wakeup = Arc::new(wakeup.map_err(io::Error::from)?);
    let notifier = {
        let wakeup = wakeup.clone();
        Arc::new(move || _ = rustix::io::write(&wakeup, &1u64.to_ne_bytes()))
    };
    let disk = disk.map(open_disk).transpose()?;
    let parts =
        |ram| Parts { ram, vcpus, confine_vcpu: || filter_thread(Role::Vcpu), notifier, disk };

    let landlock;
    let vm = match start {
        Start::Boot { kernel, initrd, cmdline, cpu_model } => {
            let kvm = kvm.with_cpu_model(cpu_model);
            let ram = Arc::new(Ram::blank(layout)?);
            let kernel = kernel.take();
            let initrd = initrd.map(read_all).transpose()?;
            let tracker = RamTracker::new(ram.clone())?;
            watch.lap("memory");
            landlock = confine::drop_rights(&wakeup)?;
            let boot = Boot { kernel: &kernel, initrd: initrd.as_deref(), cmdline: &cmdline };
            Vm::new(Machine::boot(&kvm, parts(ram), boot)?, tracker, None, wakeup)?
        }
        Start::Restore { id, state, layers, captured_pages, mode, prefault, hint, disk_reads } => {
            let chain = Arc::new(open_chain(layers)?);
            let is_mapped = mode == RestoreMode::Mmap;
            let mapped = is_mapped.then(|| MappedLayers::new(chain.clone())).transpose()?;
            let added_memory = unseen_memory(&layout, captured_pages);
            let hint = hint.map(Fd::take);
            let restore = Restore { layout, captured_pages, chain, mode, prefault, hint };
            let Restored { ram, tracker, pager, working_set } = restore.run()?;
            watch.lap("memory");
            landlock = confine::drop_rights(&wakeup)?;
            if let Some(pager) = pager {
                start_pager(pager)?;
            }
            let machine = Machine::restore(&kvm, parts(ram), &state)?;
            if let Some(working_set) = working_set.as_ref().filter(|_| is_mapped) {
                machine.pre_fault(&working_set.populate_waking());
            }
            let disk_reads = disk_reads.map(Fd::take);
            let restored =
                RestoredFrom { id, state, added_memory, mapped, working_set, disk_reads };
            Vm::new(machine, tracker, Some(restored), wakeup)?
        }
    };
    watch.lap("machine");
    Ok((vm, Built { timings: watch.into_laps(), landlock }))
}

/// The guest-physical ranges that RAM has grown by since it was captured.
fn unseen_memory(layout: &Layout, captured_pages: u64) -> Vec<Range<u64>> {
    let seen_steps = (captured_pages * PAGE).saturating_sub(layout.boot_bytes()) / GROWTH_STEP;
    let steps = (0..layout.added / GROWTH_STEP).zip(layout.growth_steps());
    steps.filter(|(step, _)| *step >= seen_steps).map(|(_, range)| range).collect()
}

fn start_pager(pager: Pager) -> io::Result<()> {
    let run = || {
        let error = match filter_thread(Role::Pager) {
            Ok(()) => pager().into(),
            Err(error) => error.into(),
        };
        status::exit(&error)
    };
    std::thread::Builder::new().name("ondemand".into()).spawn::<_, ()>(run).map(drop)
}

fn open_chain(files: Vec<LayerFile>) -> Result<Chain> {
    let mut layers = Vec::new();
    for LayerFile { fd, path } in files {
        let layer = Layer::open(fd.take(), path)?;
        status::watch(&layer)?;
        layers.push(layer);
    }
    Ok(Chain::new(layers))
}

fn open_disk(files: DiskFiles) -> Result<Disk> {
    let DiskFiles { layers, overlay, pages, overlay_lifetime, limits } = files;
    let mut disk = Disk::open(open_chain(layers)?, overlay.take(), pages, overlay_lifetime)?;
    disk.set_limits(limits);
    Ok(disk)
}

fn read_all(fd: Fd) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fd.take::<File>().read_to_end(&mut bytes)?;
    Ok(bytes)
}
