//! Sweeps up after commands that were killed, and frees what nothing needs any more.

use std::time::Duration;

use ramet_cgroup::Cgroup;
use ramet_core::{ErrorKind, Id, Name, Result};
use ramet_store::BootFiles;
use ramet_store::sweep::{self, Mode, Report};

use crate::locked::{self, LockedVm, Repair, needed_repair};
use crate::node::Node;
use crate::record_file::Copies;
use crate::state::Recovery;
use crate::survey::check_files;
use crate::vm::{self, Stored, Vm};

/// A VMM that has lost its VM leaves its cgroup once the kernel has torn it down.
const ORPHAN_EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// What the VMs' records name, and so must stay.
#[derive(Default)]
struct InUse {
    cgroups: Vec<Id>,
    groups: Vec<Id>,
    boot_files: Vec<BootFiles>,
    /// Whether some record cannot be read, and so may name anything.
    is_incomplete: bool,
}

/// Returns a line for each thing that was put right, or would be, or is damaged. `current_initrd`
/// stands for this build's kernel and agent, where those are known.
pub fn gc(node: &Node, mode: Mode, current_initrd: Option<&Name>) -> Result<Vec<String>> {
    let mut report = Report { mode, lines: Vec::new() };
    for name in node.vm_names()? {
        match sweep_vm(node, &name, &mut report) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                report.lines.push(format!("{error}; it is kept"));
            }
            _ => {}
        }
    }

    // A record is written before its cgroup is made, so the cgroups are listed first.
    let hierarchy = node.cgroups().ok();
    let cgroups = hierarchy.iter().flat_map(|hierarchy| {
        hierarchy.ids().into_iter().map(|id| Cgroup { hierarchy: hierarchy.clone(), id })
    });
    let cgroups: Vec<_> = cgroups.collect();
    let abandoned = sweep::abandoned_folders(&node.store)?;
    let in_use = find_in_use(node)?;

    for cgroup in cgroups.iter().filter(|cgroup| !in_use.cgroups.contains(&cgroup.id)) {
        if cgroup.cpu_folder().exists() && !(in_use.is_incomplete && cgroup.has_processes()) {
            let finding = format!("cgroup {}: no VM has it", cgroup.cpu_folder().display());
            report.repair(finding, || cgroup.remove_within(ORPHAN_EXIT_TIMEOUT));
        }
    }
    if let Some(hierarchy) = hierarchy.filter(|_| mode == Mode::Repair) {
        node.remove_empty_hierarchy(&hierarchy);
    }
    for folder in abandoned {
        // Without its marker, a group that was abandoned would count as committed.
        if !in_use.groups.iter().any(|id| node.store.temporary.path_of(*id) == folder.path) {
            folder.delete(&mut report);
        }
    }
    sweep::sweep_partial_files(&node.store, &mut report)?;
    let of_snapshots = sweep::sweep_snapshots(&node.store, current_initrd, &mut report)?;
    if let Some(mut needed) = of_snapshots.filter(|_| !in_use.is_incomplete) {
        needed.extend(in_use.boot_files);
        sweep::sweep_boot_files(&node.store, &needed, &mut report)?;
    }
    Ok(report.lines)
}

fn sweep_vm(node: &Node, name: &Name, report: &mut Report) -> Result<()> {
    const LEFT_BEHIND: &str = "left behind by a command that died";
    let folder = vm::open_folder(&node.home, name)?;
    if !folder.try_lock().unwrap_or(false) {
        return Ok(());
    }
    let vm = match Vm::read(name, folder)? {
        Stored::Vm(vm) => *vm,
        Stored::NeverWritten(folder) => {
            let finding = format_args!("VM {name}: {LEFT_BEHIND}");
            report.repair(finding, || locked::remove_folder(node, &folder));
            return Ok(());
        }
    };
    let finding = match needed_repair(node, &vm)? {
        Some(Repair::State(Recovery::Remove)) => Some(LEFT_BEHIND.into()),
        Some(Repair::State(Recovery::EndVmm(transition))) => {
            vm.record.state.after(transition).map(|state| format!("is in fact {state}"))
        }
        Some(Repair::State(Recovery::CancelHibernation)) => {
            Some("left half hibernated by a command that died".into())
        }
        Some(Repair::Helpers) => Some("has lost its network or its ports".into()),
        None if vm.copies == Copies::OneIsDamaged => {
            Some("one copy of its record is damaged, and the other replaces it".into())
        }
        None => check_files(node, &vm).map(|()| None).map_err(|cause| vm::damaged(name, cause))?,
    };
    report.lines.extend(finding.map(|finding: String| format!("VM {name}: {finding}")));
    if report.mode == Mode::DryRun {
        return Ok(());
    }
    let Some(mut vm) = LockedVm::recover(node, name, vm.folder)? else { return Ok(()) };
    if vm.copies == Copies::OneIsDamaged {
        vm.store_record()?;
    }
    // A command may have died after it had ended the VMM, and before it had tidied up.
    if !vm.record.state.is_live() {
        vm.kill_vmm()?;
    }
    vm.prune()
}

fn find_in_use(node: &Node) -> Result<InUse> {
    let mut in_use = InUse::default();
    for name in node.vm_names()? {
        match Vm::peek(&node.home, &name) {
            Ok(Vm { record, .. }) => {
                in_use.cgroups.push(record.id);
                in_use.groups.extend(record.group);
                in_use.boot_files.push(record.spec.boot);
            }
            Err(error) => in_use.is_incomplete |= error.kind() != ErrorKind::NotFound,
        }
    }
    Ok(in_use)
}
