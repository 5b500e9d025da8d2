//! From a snapshot to new VMs: clones, forks, and the throwaway of a `run`.

use std::io::Write;
use std::os::unix::net::UnixStream;

use ramet_core::{Context, Id, Name, Result, failpoint};
use ramet_store::Durability;
use ramet_vmm::stopwatch::Stopwatch;

use crate::capture::{
    Afterwards, Captured, adopt_as_parent, capture, copy_budget_for, flush_guest,
};
use crate::group::Group;
use crate::info::VmInfo;
use crate::launch::{Launched, Loading};
use crate::locked::LockedVm;
use crate::node::Node;
use crate::options::{Clones, FirstRequest, Removal, RestoreOptions, Started};
use crate::record::Record;
use crate::restore_plan::{Hints, RestorePlan};
use crate::state::{Action, Lifetime};
use crate::{lifecycle, preload};

/// Clones that load side by side. Each holds a few descriptors meanwhile.
const BATCH: usize = 16;
/// What an empty socket is sure to take without blocking.
const SOCKET_ROOM: usize = 16 << 10;

pub fn clone(
    node: &Node,
    name: &Name,
    clones: Clones,
    options: RestoreOptions,
) -> Result<Vec<VmInfo>> {
    let watch = Stopwatch::start();
    let names = clones.names(name)?;
    preload::if_due(node, name);
    let plan = RestorePlan::new(node, node.store.snapshot(name)?, Some(name.clone()), options)?;
    start_all_or_none(node, &plan, &names, watch)
}

pub fn fork(
    node: &Node,
    name: &Name,
    clones: Clones,
    options: RestoreOptions,
) -> Result<Vec<VmInfo>> {
    let mut watch = Stopwatch::start();
    let names = clones.names(name)?;
    let mut vm = LockedVm::lock(node, name)?;
    vm.permit(Action::Capture)?;
    flush_guest(&vm)?;
    watch.lap("flush");
    let Captured { mut snapshot, staging: _staging } =
        capture(&vm, copy_budget_for(&vm, names.len()), Afterwards::KeepRunning)?;
    adopt_as_parent(&mut vm, &snapshot)?;
    drop(vm);
    watch.lap("capture");
    watch.record("capture.pause", snapshot.manifest.pause_us);
    snapshot.durability = Durability::Temporary;
    let parent = snapshot.manifest.parent.clone();
    let plan = RestorePlan::new(node, snapshot, parent, options)?;
    start_all_or_none(node, &plan, &names, watch)
}

/// Starts a throwaway clone, with `first` already on its first stream.
pub fn run(
    node: &Node,
    name: &Name,
    options: RestoreOptions,
    first: FirstRequest,
) -> Result<Started> {
    let watch = Stopwatch::start();
    preload::if_due(node, name);
    let plan = RestorePlan::new(node, node.store.snapshot(name)?, Some(name.clone()), options)?;
    let loading = load(node, &plan, &Name::generate("run"), Lifetime::Throwaway, None, watch)?;

    let (first_stream, theirs) = UnixStream::pair().cannot("make a socket")?;
    let has_agent = !plan.snapshot.manifest.spec.is_bare();
    let fits_at_once = first.bytes.len() <= SOCKET_ROOM;
    if has_agent && fits_at_once {
        send(&first, &first_stream)?;
    }
    let Launched { vm, lifeline } = loading.arm(Some(theirs))?.resume()?.commit()?;
    if has_agent && !fits_at_once {
        send(&first, &first_stream)?;
    }
    Ok(Started { info: vm.info()?, first_stream, lifeline })
}

fn send(request: &FirstRequest, mut stream: &UnixStream) -> Result<()> {
    stream.write_all(&request.bytes).cannot("send the command")?;
    if !request.more {
        stream.shutdown(std::net::Shutdown::Write).cannot("end the command's input")?;
    }
    Ok(())
}

fn start_all_or_none(
    node: &Node,
    plan: &RestorePlan,
    names: &[Name],
    watch: Stopwatch,
) -> Result<Vec<VmInfo>> {
    let group = (names.len() > 1).then(|| Group::begin(&node.store.temporary)).transpose()?;
    let mut started = Vec::new();
    let group_id = group.as_ref().map(|group| group.id);
    let mut outcome = start_in_batches(node, plan, names, group_id, watch, &mut started);
    if let (Ok(()), Some(group)) = (&outcome, &group) {
        failpoint("group-started");
        outcome = group.remove_marker();
        if outcome.is_ok() && !plan.snapshot.manifest.spec.is_bare() {
            outcome = group.sync();
        }
    }
    let Err(error) = outcome else { return Ok(started) };

    let remove = |vm: &&VmInfo| lifecycle::remove(node, &vm.name, Removal::Forced).is_err();
    let left = started.iter().filter(remove).count();
    // While the marker stays, recovery removes whichever are left.
    if let Some(group) = group.filter(|_| left == 0) {
        _ = group.remove_marker();
    }
    Err(error)
}

fn start_in_batches(
    node: &Node,
    plan: &RestorePlan,
    names: &[Name],
    group: Option<Id>,
    watch: Stopwatch,
    started: &mut Vec<VmInfo>,
) -> Result<()> {
    // The first clone's timings include opening the snapshot.
    let mut first_watch = Some(watch);
    for batch in names.chunks(BATCH) {
        let mut loading = Vec::new();
        for name in batch {
            let watch = first_watch.take().unwrap_or_else(Stopwatch::start);
            loading.push(load(node, plan, name, Lifetime::Lasting, group, watch)?);
        }
        let mut resumed = Vec::new();
        for vm in loading {
            resumed.push(vm.arm(None)?.resume()?);
        }
        for vm in resumed {
            started.push(vm.commit()?.vm.info()?);
        }
    }
    Ok(())
}

fn load<'n>(
    node: &'n Node,
    plan: &RestorePlan,
    name: &Name,
    lifetime: Lifetime,
    group: Option<Id>,
    mut watch: Stopwatch,
) -> Result<Loading<'n>> {
    let snapshot = &plan.snapshot;
    let record = Record { group, ..plan.new_record(node, lifetime)? };
    let hints = if snapshot.durability == Durability::Lasting { Hints::Use } else { Hints::Skip };
    let start = plan.start(&record, hints)?;
    watch.lap("open");
    let vm = LockedVm::create(node, name, record)?;
    let loading = Loading::begin(vm, start, Some(&snapshot.folder), watch)?;
    // This overlaps with the VMM's loading.
    plan.link_layers_into(&loading.vm().folder)?;
    Ok(loading)
}
