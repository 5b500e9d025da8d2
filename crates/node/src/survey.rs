//! Listing and inspecting VMs and snapshots. One that is damaged is shown so, and hides no other.

use std::os::unix::fs::MetadataExt;

use ramet_core::{Context, Error, ErrorKind, Name, Result, describe};
use ramet_snapshot::PAGE;
use ramet_store::Manifest;
use ramet_vmm::stopwatch::micros;

use crate::info::{SnapshotInfo, Usage, VmInfo, timestamp};
use crate::locked::look;
use crate::node::Node;
use crate::state::State;
use crate::vm::{self, OVERLAY, Vm};

pub fn list(node: &Node) -> Result<Vec<VmInfo>> {
    let names = node.vm_names()?;
    // The only error left is that of a VM that was removed since the listing.
    Ok(names.iter().filter_map(|name| inspect(node, name).ok()).collect())
}

pub fn inspect(node: &Node, name: &Name) -> Result<VmInfo> {
    match look(node, name).and_then(|vm| describe_vm(node, &vm)) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            let folder = vm::open_folder(&node.home, name).ok();
            let pid = folder.and_then(|folder| vm::any_vmm(&folder).pid().unwrap_or(None));
            let pid = pid.map(|pid| pid.as_raw_pid().cast_unsigned());
            Ok(VmInfo::unreadable(name.clone(), pid, error.to_string()))
        }
        other => other,
    }
}

fn describe_vm(node: &Node, vm: &Vm) -> Result<VmInfo> {
    let mut info = vm.info()?;
    if let Some(pid) = info.pid {
        let throttled = vm.record.cgroup.as_ref().ok().and_then(|cgroup| cgroup.throttled());
        let throttled_us = throttled.map_or(0, micros);
        info.usage = usage(pid).map(|usage| Usage { throttled_us, ..usage });
        info.waiting = why_disk_waits(vm);
    }
    // Files come and go under a command that is working on the VM, so the second look holds it off.
    if check_files(node, vm).is_err() && vm.folder.try_lock().unwrap_or(false) {
        let checked = check_files(node, &Vm::peek(&node.home, &vm.name)?);
        if let Err(cause) = checked {
            info.state = State::Damaged;
            info.reason = Some(cause.to_string());
            info.damaged = Some(cause.to_string());
        }
    }
    Ok(info)
}

/// Checks that a VM with no process has the files that it needs to run again. That is quick.
pub fn check_files(node: &Node, vm: &Vm) -> Result<()> {
    let record = &vm.record;
    if record.state == State::Hibernated {
        node.store.snapshot_in(&vm.folder)?.check_indexes()?;
    }
    if record.state == State::Stopped && !record.spec.is_bare() {
        let layers = node.store.layers_in(&vm.folder);
        record.disk.file_names().try_for_each(|name| layers.check_index(&name))?;
        let path = vm.folder.path.join(OVERLAY);
        let length = path.metadata().cannot(format_args!("find {}", path.display()))?.len();
        if record.overlay_bytes.is_some_and(|expected| length < expected) {
            return Err(Error::failed(format_args!("{} was cut short", path.display())));
        }
    }
    Ok(())
}

fn why_disk_waits(vm: &Vm) -> Option<String> {
    if !vm.disk_is_waiting() {
        return None;
    }
    let overlay = vm.folder.read_only(OVERLAY).ok()?;
    // The request that waits may be this large.
    const LARGEST_WRITE: u64 = 4 << 20;
    let used = overlay.metadata().ok()?.blocks() * 512 + vm.record.hibernated_disk_bytes;
    let limits = vm.record.grants.disk;
    let why = if limits.max_written_bytes.is_some_and(|max| used + LARGEST_WRITE > max) {
        "it has written all that it may to its disk"
    } else if limits.reserve_bytes.is_some() {
        "the host's disk is low on space"
    } else {
        "the host's disk is full"
    };
    Some(why.into())
}

fn usage(pid: u32) -> Option<Usage> {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let stat = read("stat")?;
    // User and system time are the 12th and 13th fields after the name.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: u64 = times.filter_map(|field| field.parse::<u64>().ok()).sum();
    let statm = read("statm")?;
    let pages: Vec<u64> = statm.split_whitespace().map_while(|field| field.parse().ok()).collect();
    let [_size, resident, shared, ..] = pages[..] else { return None };
    Some(Usage {
        cpu_us: ticks * 1_000_000 / rustix::param::clock_ticks_per_second(),
        throttled_us: 0,
        private_bytes: resident.saturating_sub(shared) * PAGE,
    })
}

pub fn list_snapshots(node: &Node) -> Result<Vec<SnapshotInfo>> {
    let mut snapshots = Vec::new();
    for name in node.store.snapshots.names()?.into_iter().filter(|name| !name.is_internal()) {
        match inspect_snapshot(node, &name) {
            Ok(info) => snapshots.push(info),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => snapshots.push(SnapshotInfo::unreadable(name, error.to_string())),
        }
    }
    Ok(snapshots)
}

pub fn inspect_snapshot(node: &Node, name: &Name) -> Result<SnapshotInfo> {
    let snapshot = node.store.snapshot(name)?;
    let Manifest { spec, pages, parent, created, stored_bytes, pause_us, .. } = &snapshot.manifest;
    Ok(SnapshotInfo {
        name: name.clone(),
        parent: parent.clone().filter(|parent| !parent.is_internal()),
        created: timestamp(*created),
        image: spec.image(),
        cpus: spec.vcpus,
        cpu_model: spec.cpu_model,
        memory_bytes: spec.layout.bytes(),
        max_memory_bytes: spec.layout.capacity,
        stored_bytes: *stored_bytes,
        layers: pages.ram.0.len(),
        pause_us: *pause_us,
        files: snapshot.paths(),
        damaged: snapshot.check_indexes().err().map(|error| describe(&error)),
    })
}
