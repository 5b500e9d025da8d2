//! Sweeps up after commands that were killed.

use std::time::{Duration, Instant};

use super::Local;
use super::cgroup::{Leaf, Parent};
use super::store::{Folder, Spec, names_in};
use super::vm::{Seen, Vm, open_folder};
use crate::error::{Context, found};
use crate::state::Recovery;
use crate::{Name, Result};

/// A boot stores its kernel a moment before any record names it.
const BLOB_GRACE: Duration = Duration::from_secs(3600);

struct Sweep {
    dry_run: bool,
    findings: Vec<String>,
}

impl Sweep {
    fn put_right(&mut self, finding: String, fix: impl FnOnce() -> Result<()>) -> Result<()> {
        self.findings.push(finding);
        if self.dry_run { Ok(()) } else { fix() }
    }
}

impl Local {
    /// Returns a line for each thing that was, or would be, put right.
    pub fn gc(&self, dry_run: bool) -> Result<Vec<String>> {
        let mut sweep = Sweep { dry_run, findings: Vec::new() };
        // A record is written before its cgroup is made, so the cgroups are listed first.
        let parent = Parent::find(&self.config).ok();
        let mut leaves = parent.iter().flat_map(Parent::leaves).collect::<Vec<_>>();
        let mut specs = Vec::new();
        for name in self.vm_names()? {
            if let Some(vm) = Seen::peek(&self.config.home, &name)? {
                leaves.retain(|leaf| vm.record.cgroup.as_ref() != Ok(leaf));
                specs.push(vm.record.spec);
            }
            self.sweep_vm(&name, &mut sweep)?;
        }
        for leaf in leaves.iter().filter(|leaf| leaf.cpu_folder().exists()) {
            sweep.put_right(
                format!("cgroup {}: no VM has it", leaf.cpu_folder().display()),
                || leaf.remove(),
            )?;
        }
        parent.iter().filter(|_| !dry_run).for_each(Parent::remove_if_empty);
        self.sweep_staging(&mut sweep)?;
        self.sweep_blobs(specs, &mut sweep)?;
        Ok(sweep.findings)
    }

    fn sweep_vm(&self, name: &Name, sweep: &mut Sweep) -> Result<()> {
        let Ok(folder) = open_folder(&self.config.home, name) else { return Ok(()) };
        if !is_abandoned(&folder) {
            return Ok(());
        }
        let recovery = match Seen::peek(&self.config.home, name)? {
            Some(vm) => vm.record.state.recovery(vm.record.throwaway, vm.vmm().pid()?.is_some()),
            None => Some(Recovery::Reclaim),
        };
        let finding = match recovery {
            Some(Recovery::Reclaim) => Some("left behind by a command that died".into()),
            Some(Recovery::Settle(state)) => Some(format!("is in fact {state}")),
            Some(Recovery::Resume) => Some("left paused by a command that died".into()),
            None => None,
        };
        sweep.findings.extend(finding.map(|finding: String| format!("VM {name}: {finding}")));
        if sweep.dry_run {
            return Ok(());
        }
        let Some(vm) = Vm::recovered(name, folder)? else { return Ok(()) };
        // A command may have died after it had ended the VMM, and before it had tidied up.
        vm.record
            .cgroup
            .iter()
            .filter(|_| !vm.record.state.is_live())
            .try_for_each(Leaf::remove)?;
        vm.prune()
    }

    fn sweep_staging(&self, sweep: &mut Sweep) -> Result<()> {
        let tmp = self.config.home.join("tmp");
        for path in
            names_in(&tmp).cannot("list temporary folders")?.iter().map(|name| tmp.join(name))
        {
            let folder = found(Folder::open(path.clone())).cannot("open a temporary folder")?;
            if let Some(_held) = folder.filter(is_abandoned) {
                let remove = || {
                    found(std::fs::remove_dir_all(&path))
                        .map(drop)
                        .cannot("remove a temporary folder")
                };
                sweep.put_right(
                    format!("{}: left behind by a command that died", path.display()),
                    remove,
                )?;
            }
        }
        Ok(())
    }

    fn sweep_blobs(&self, mut specs: Vec<Spec>, sweep: &mut Sweep) -> Result<()> {
        for name in self.snapshots.names()? {
            // A snapshot that cannot be read may need any of them.
            let Ok(snapshot) = self.snapshot(&name) else { return Ok(()) };
            specs.push(snapshot.manifest.spec);
        }
        let named =
            specs.iter().flat_map(|spec| [&spec.boot.kernel].into_iter().chain(&spec.boot.initrd));
        let named: Vec<_> = named.map(|name| self.blob_path(name)).collect();
        let blobs = self.config.home.join("blobs");
        for path in names_in(&blobs).cannot("list kernels")?.iter().map(|name| blobs.join(name)) {
            let age = path
                .metadata()
                .and_then(|file| file.modified())
                .ok()
                .and_then(|at| at.elapsed().ok());
            if age.is_some_and(|age| age > BLOB_GRACE) && !named.contains(&path) {
                let remove =
                    || found(std::fs::remove_file(&path)).map(drop).cannot("remove a kernel");
                sweep.put_right(format!("{}: nothing boots from it", path.display()), remove)?;
            }
        }
        Ok(())
    }
}

/// Takes the lock if its owner has died. A VMM that was forked just before shares the lock until it
/// has had a moment to close what it inherited, so a lock that is held gets a second chance.
fn is_abandoned(folder: &Folder) -> bool {
    let deadline = Instant::now() + Duration::from_secs(2);
    while folder.path.exists() && Instant::now() < deadline {
        if folder.try_lock().unwrap_or(false) {
            return true;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    false
}
