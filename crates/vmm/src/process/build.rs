//! Turns a launch message into a paused VM.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ramet_devices::Disk;
use ramet_hypervisor::kvm::Kvm;
use ramet_memory::{GROWTH_STEP, History, Ram, Restore, RestoreMode, Restored};
use ramet_snapshot::{Chain, Layer, PAGE};
use rustix::event::EventfdFlags;

use super::seccomp::{Role, filter_thread};
use super::{Channel, Console, Origin, Vmm, confine, status};
use crate::Result;
use crate::api::{Built, DiskFiles, Fd, Launch, LayerFile, Start, Timings};
use crate::machine::{Boot, Machine, Parts};

/// How much of a clone's life its hint is about.
const FIRST_MOMENTS: Duration = Duration::from_secs(2);

pub fn build(launch: Launch) -> Result<(Vmm, Built)> {
    let Launch { kvm, two_level_paging, status, vcpus, layout, start, disk } = launch;
    let (mut timings, mut since) = (Timings::new(), Instant::now());
    let mut lap = |phase: &str| {
        let took = std::mem::replace(&mut since, Instant::now()).elapsed();
        timings.push((phase.into(), took.as_micros().try_into().unwrap_or(u64::MAX)));
    };
    status::claim(status.take())?;
    let kvm = Kvm::new(kvm.take(), two_level_paging);

    let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
    let bell = Arc::new(bell.map_err(std::io::Error::from)?);
    let ring = bell.clone();
    let ring = Arc::new(move || _ = rustix::io::write(&ring, &1u64.to_ne_bytes()));
    let channel = disk.is_some().then(Channel::new);
    let disk = disk.map(open_disk).transpose()?;
    let (registration, confine_vcpu) = (Default::default(), || filter_thread(Role::Vcpu));
    let parts = |ram| Parts { ram, vcpus, registration, confine_vcpu, bell: ring, disk };

    let landlock;
    let (machine, history, origin, working_set) = match start {
        Start::Boot { kernel, initrd, cmdline } => {
            let ram = Arc::new(Ram::blank(layout)?);
            let (kernel, initrd) = (kernel.take(), initrd.map(read).transpose()?);
            let history = History::new(ram.clone())?;
            lap("memory");
            landlock = confine::drop_rights(&bell)?;
            let boot = Boot { kernel: &kernel, initrd: initrd.as_deref(), cmdline: &cmdline };
            (Machine::boot(&kvm, parts(ram), boot)?, history, None, None)
        }
        Start::Restore { id, state, layers, captured_pages, mode, prefault, hint } => {
            let chain = Arc::new(open_chain(layers)?);
            let hint = hint.map(Fd::take);
            let restore = Restore { layout, captured_pages, chain, mode, prefault, hint };
            let Restored { ram, history, pager, working_set } = restore.run()?;
            lap("memory");
            landlock = confine::drop_rights(&bell)?;
            if let Some(pager) = pager {
                let thread = std::thread::Builder::new().name("ondemand".into());
                thread.spawn(|| {
                    let confined = filter_thread(Role::Pager);
                    status::exit(&confined.map_or_else(Into::into, |()| pager().into()))
                })?;
            }
            let layout = ram.layout();
            let known = (captured_pages * PAGE).saturating_sub(layout.boot_bytes());
            let steps = (0..layout.added / GROWTH_STEP).zip(layout.growth_steps());
            let added = steps.filter(|(step, _)| *step >= known / GROWTH_STEP);
            let added_memory = added.map(|(_, range)| range).collect();
            let machine = Machine::restore(&kvm, parts(ram), &state)?;
            if let Some(working_set) = working_set.as_ref().filter(|_| mode == RestoreMode::Mmap) {
                machine.pre_fault(&working_set.populate_waking());
            }
            (machine, history, Some(Origin { id, state, added_memory }), working_set)
        }
    };
    lap("machine");

    let vmm = Vmm {
        machine,
        history,
        working_set,
        review_at: Instant::now() + FIRST_MOMENTS,
        bell,
        console: Console::default(),
        channel,
        network: None,
        spare_link: None,
        parent: origin.as_ref().map(|origin| origin.id),
        origin,
        last_capture: None,
        paused: true,
        running: false,
        lifeline: None,
        listener: None,
        clients: Vec::new(),
    };
    Ok((vmm, Built { timings, landlock }))
}

fn open_chain(files: Vec<LayerFile>) -> Result<Chain> {
    let layers = files.into_iter().map(|LayerFile { fd, path }| {
        let layer = Layer::open(fd.take(), path)?;
        status::watch(&layer)?;
        Ok(layer)
    });
    layers.collect::<Result<_>>().map(Chain::new)
}

fn open_disk(DiskFiles { layers, overlay, pages, durable }: DiskFiles) -> Result<Disk> {
    Ok(Disk::open(open_chain(layers)?, overlay.take(), pages, durable)?)
}

fn read(fd: Fd) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fd.take::<File>().read_to_end(&mut bytes)?;
    Ok(bytes)
}
