//! The cgroup that holds all the VMs of one home folder, and its fence: the CPUs that they may use.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ramet_core::Id;
use rustix::fs::{Access, StatVfsMountFlags};
use serde::{Deserialize, Serialize};

use crate::cpu_set::CpuSet;
use crate::error::{Error, Result};
use crate::files::{cannot, lists, make_folder, read, write};
use crate::membership::{LEAF, Membership};

const MOUNT: &str = "/sys/fs/cgroup";
/// Beside the VMs' cgroups on v2, for the processes of their networks and ports.
const HELPERS: &str = "helpers";
/// Processes may be forking while they are moved.
const MAX_MOVE_ROUNDS: usize = 20;
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hierarchy {
    V2 { folder: PathBuf },
    V1 { cpu: PathBuf, cpuset: Option<PathBuf> },
}

/// What the VMs in a hierarchy can be given.
pub(crate) struct Offer {
    pub controllers: String,
    /// The CPUs inside the fence, where there is a cpuset controller.
    pub cpus: Option<CpuSet>,
}

impl Hierarchy {
    /// Finds where this user can keep the cgroups of `home`, under `delegated` if that is given.
    /// Changes nothing. The error says how to get a cgroup.
    pub fn find(home: &Path, delegated: Option<&Path>) -> Result<Self> {
        Self::find_under(Path::new(MOUNT), &Membership::of_this_process(), home, delegated)
    }

    pub(crate) fn find_under(
        mount: &Path,
        membership: &Membership,
        home: &Path,
        delegated: Option<&Path>,
    ) -> Result<Self> {
        let name = folder_name(home);
        let if_writable = |base: &Path| {
            rustix::fs::access(base, Access::WRITE_OK).is_ok().then(|| base.join(&name))
        };
        let v2 = |base: &Path| {
            let folder = if_writable(base)?;
            let has_cpu = read(base, "cgroup.controllers").is_ok_and(|list| lists(&list, "cpu"));
            has_cpu.then_some(Self::V2 { folder })
        };
        if let Some(base) = delegated {
            return v2(base).ok_or_else(|| Error::NotDelegated(base.into()));
        }
        let v1_folder =
            |controller| if_writable(&membership.subtree(&mount.join(controller), controller)?);
        let v1 = || Some(Self::V1 { cpu: v1_folder("cpu")?, cpuset: v1_folder("cpuset") });
        let user_service = || {
            let user = rustix::process::getuid().as_raw();
            let service = format!("user.slice/user-{user}.slice/user@{user}.service");
            v2(&mount.join(service)).filter(|_| !membership.sees_past_its_container())
        };
        let own = membership.subtree(mount, "").and_then(|subtree| v2(&subtree));
        own.or_else(v1).or_else(user_service).ok_or_else(|| {
            let is_read_only = rustix::fs::statvfs(mount)
                .is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY));
            let is_container = membership.has_pid_namespace || membership.sees_past_its_container();
            if is_read_only && is_container { Error::ReadOnlyInContainer } else { Error::NoCgroup }
        })
    }

    /// Fails if the kernel will not give its VMs the controllers. Other failures are left for
    /// [`Cgroup::provision`](crate::Cgroup::provision) to meet.
    pub fn check_usable(&self) -> Result<()> {
        use ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy, Unsupported};
        let Self::V2 { folder } = self else { return Ok(()) };
        let Err(error) = enable_controllers(folder) else { return Ok(()) };
        match &error {
            Error::File { source, .. }
                if matches!(
                    source.kind(),
                    PermissionDenied | ReadOnlyFilesystem | ResourceBusy | Unsupported
                ) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// On v2, the folder for helpers to be cloned into, so that they last as long as their VMs do.
    pub fn open_helpers(&self) -> Result<Option<File>> {
        let Self::V2 { folder } = self else { return Ok(None) };
        let helpers = folder.join(HELPERS);
        make_folder(&helpers)?;
        File::open(&helpers).map(Some).map_err(cannot("enter cgroup", &helpers))
    }

    /// False where a record that names this hierarchy was copied from another home folder.
    pub fn belongs_to(&self, home: &Path) -> bool {
        self.cpu_folder().ends_with(folder_name(home))
    }

    /// The id of every VM that has a cgroup here.
    pub fn ids(&self) -> Vec<Id> {
        let entries = self.folders().flat_map(std::fs::read_dir).flatten().flatten();
        let names: BTreeSet<_> = entries.map(|entry| entry.file_name()).collect();
        names.iter().filter_map(|name| Id::parse(name.to_str()?)).collect()
    }

    /// The kernel refuses while a VM has a cgroup in the CPU folder. The cpuset folder then stays
    /// too, since it looks empty until that VM's process has entered it.
    pub fn remove_if_empty(&self) {
        if self.ids().is_empty() {
            _ = std::fs::remove_dir(self.cpu_folder().join(HELPERS));
        }
        for folder in self.folders() {
            if ramet_core::found(std::fs::remove_dir(folder)).is_err() {
                return;
            }
        }
    }

    pub fn cpu_folder(&self) -> &Path {
        match self {
            Self::V2 { folder } | Self::V1 { cpu: folder, .. } => folder,
        }
    }

    /// The CPUs that VMs could be placed on.
    pub fn available_cpus(&self) -> Result<CpuSet> {
        let (folder, file) = match self {
            Self::V2 { folder } => (Some(folder), "cpuset.cpus.effective"),
            Self::V1 { cpuset, .. } => (cpuset.as_ref(), "cpuset.cpus"),
        };
        let cpus = folder.and_then(|folder| read_cpus(folder.parent()?, file));
        cpus.ok_or(Error::PlacementNeedsCpuset)
    }

    pub(crate) fn folders(&self) -> impl Iterator<Item = &Path> {
        let cpuset = match self {
            Self::V2 { .. } => None,
            Self::V1 { cpuset, .. } => cpuset.as_deref(),
        };
        [self.cpu_folder()].into_iter().chain(cpuset)
    }

    /// Makes the hierarchy if need be, with its fence.
    pub(crate) fn prepare(&self, fence: Option<&CpuSet>) -> Result<Offer> {
        let (controllers, cpuset) = match self {
            Self::V2 { folder } => {
                let controllers = enable_controllers(folder)?;
                let cpuset = lists(&controllers, "cpuset").then_some(folder);
                (controllers, cpuset)
            }
            Self::V1 { cpu, cpuset } => {
                make_folder(cpu)?;
                ("cpu".into(), cpuset.as_ref())
            }
        };
        let Some(folder) = cpuset else {
            return match fence {
                None => Ok(Offer { controllers, cpus: None }),
                Some(_) => Err(Error::FenceNeedsCpuset),
            };
        };
        let available = self.available_cpus()?;
        let fence = fence.unwrap_or(&available).clone();
        if !fence.is_within(&available) {
            return Err(Error::FenceOutsideHost { fence, available });
        }
        if read_cpus(folder, "cpuset.cpus").as_ref() != Some(&fence) {
            self.move_fence(folder, &fence)?;
        }
        Ok(Offer { controllers, cpus: Some(fence) })
    }

    /// The kernel would narrow a placement that the new fence cuts, and say nothing.
    fn move_fence(&self, folder: &Path, fence: &CpuSet) -> Result<()> {
        if let Self::V1 { .. } = self {
            make_folder(folder)?;
            write(folder, "cpuset.mems", read(&folder.join(".."), "cpuset.mems")?)?;
        }
        for id in self.ids() {
            if let Some(placed) = read_cpus(&folder.join(id.to_string()), "cpuset.cpus")
                && !placed.is_within(fence)
            {
                return Err(Error::FenceCutsPlacement { fence: fence.clone(), placed });
            }
        }
        write(folder, "cpuset.cpus", fence)
    }
}

fn folder_name(home: &Path) -> String {
    let hash = blake3::hash(home.as_os_str().as_encoded_bytes());
    format!("ramet-{}", &hash.to_hex()[..8])
}

/// Nothing where the file is missing or empty.
fn read_cpus(folder: &Path, file: &str) -> Option<CpuSet> {
    let text = read(folder, file).ok()?;
    text.parse().ok()
}

/// Returns the controllers that the children of `folder` have.
fn enable_controllers(folder: &Path) -> Result<String> {
    if let Ok(enabled) = read(folder, "cgroup.subtree_control")
        && lists(&enabled, "cpu")
    {
        return Ok(enabled);
    }
    make_folder(folder)?;
    for level in [folder.parent().expect("a cgroup that we make has a parent"), folder] {
        let offered = read(level, "cgroup.controllers")?;
        let enabled = read(level, "cgroup.subtree_control")?;
        let is_wanted = |name: &&&str| lists(&offered, name) && !lists(&enabled, name);
        let wanted: Vec<_> =
            CONTROLLERS.iter().filter(is_wanted).map(|name| format!("+{name}")).collect();
        if !wanted.is_empty() {
            move_processes_to_leaf(level)?;
            write(level, "cgroup.subtree_control", wanted.join(" "))?;
        }
    }
    read(folder, "cgroup.subtree_control")
}

/// Only the kernel's root cgroup may both have processes and pass controllers on. A container starts
/// with all of its processes at its top.
fn move_processes_to_leaf(folder: &Path) -> Result<()> {
    let is_root = !folder.join("cgroup.type").exists();
    if is_root {
        return Ok(());
    }
    let leaf = folder.join(LEAF);
    for _ in 0..MAX_MOVE_ROUNDS {
        let processes = read(folder, "cgroup.procs")?;
        if processes.is_empty() {
            return Ok(());
        }
        make_folder(&leaf)?;
        for process in processes.lines() {
            // It may have ended. One that stays is found in the next round.
            _ = write(&leaf, "cgroup.procs", process);
        }
    }
    Err(cannot("move the processes out of cgroup", folder)(ErrorKind::ResourceBusy.into()))
}
