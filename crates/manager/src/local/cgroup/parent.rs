//! Where this user can have cgroups, and the fence around all VMs.

use std::path::{Path, PathBuf};

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::{Leaf, make, read, write};
use crate::local::store::names_in;
use crate::name::Id;
use crate::{Config, CpuSet, Error, Result};

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parent {
    V2 { folder: PathBuf },
    V1 { cpu: PathBuf, cpuset: Option<PathBuf> },
}

impl Parent {
    /// Changes nothing. The error says how to get a cgroup.
    pub fn find(config: &Config) -> std::result::Result<Self, String> {
        let home = blake3::hash(config.home.as_os_str().as_encoded_bytes()).to_hex();
        let ours = |base: &Path| {
            let writable = rustix::fs::access(base, Access::WRITE_OK).is_ok();
            writable.then(|| base.join(format!("ramet-{}", &home[..8])))
        };
        let v2 = |base: &Path| {
            let has_cpu = || read(base, "cgroup.controllers").is_ok_and(|list| lists(&list, "cpu"));
            ours(base).filter(|_| has_cpu()).map(|folder| Self::V2 { folder })
        };
        if let Some(base) = &config.cgroup {
            let rule =
                "is not a cgroup v2 folder that this user can write, with the cpu controller";
            return v2(base).ok_or_else(|| format!("{} {rule}", base.display()));
        }
        let (mount, user) = (Path::new(MOUNT), rustix::process::getuid().as_raw());
        let v1 = || {
            Some(Self::V1 { cpu: ours(&mount.join("cpu"))?, cpuset: ours(&mount.join("cpuset")) })
        };
        let delegated =
            || v2(&mount.join(format!("user.slice/user-{user}.slice/user@{user}.service")));
        v2(mount).or_else(v1).or_else(delegated).ok_or_else(|| {
            "this user has no cgroup with the cpu controller; on a systemd host, set Delegate=cpu \
             cpuset memory pids for user@.service and log in again, or else set RAMET_CGROUP to a \
             delegated folder"
                .into()
        })
    }

    pub fn leaf(&self, id: Id) -> Leaf {
        Leaf { parent: self.clone(), name: id.to_string() }
    }

    /// Every VM's cgroup that exists, whoever made it.
    pub fn leaves(&self) -> Vec<Leaf> {
        let names = self.folders().flat_map(|folder| names_in(folder).unwrap_or_default());
        let names: std::collections::BTreeSet<_> =
            names.filter(|name| name.len() == 32 && !name.contains('.')).collect();
        names.into_iter().map(|name| Leaf { parent: self.clone(), name }).collect()
    }

    /// The kernel refuses while a VM is in it.
    pub fn remove_if_empty(&self) {
        self.folders().for_each(|folder| _ = std::fs::remove_dir(folder));
    }

    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        let folders = match self {
            Self::V2 { folder } => [Some(folder), None],
            Self::V1 { cpu, cpuset } => [Some(cpu), cpuset.as_ref()],
        };
        folders.into_iter().flatten().map(PathBuf::as_path)
    }

    /// The CPUs that VMs could be placed on.
    pub fn placement(&self) -> Result<CpuSet> {
        let (folder, file) = match self {
            Self::V2 { folder } => (Some(folder), "cpuset.cpus.effective"),
            Self::V1 { cpuset, .. } => (cpuset.as_ref(), "cpuset.cpus"),
        };
        let cpus = folder.and_then(|folder| read(folder.parent()?, file).ok());
        cpus.ok_or_else(|| no_cpuset("placing VMs"))?.parse()
    }

    /// Makes the parent if need be, with its fence. Returns the controllers that VMs can use, and
    /// the CPUs inside the fence if `cpuset` is one of them.
    pub(super) fn prepare(&self, fence: Option<&CpuSet>) -> Result<(String, Option<CpuSet>)> {
        let (controllers, cpuset) = match self {
            Self::V2 { folder } => {
                let controllers = enable_controllers(folder)?;
                let cpuset = lists(&controllers, "cpuset").then_some(folder);
                (controllers, cpuset)
            }
            Self::V1 { cpu, cpuset } => {
                make(cpu)?;
                ("cpu".into(), cpuset.as_ref())
            }
        };
        let Some(folder) = cpuset else {
            return fence.map_or(Ok((controllers, None)), |_| Err(no_cpuset("cpu_fence")));
        };
        let available = self.placement()?;
        let fence = fence.unwrap_or(&available);
        if !fence.is_within(&available) {
            return Err(Error::invalid(format_args!(
                "cpu_fence {fence} is outside this host's CPUs, {available}"
            )));
        }
        if read(folder, "cpuset.cpus").ok().and_then(|text| text.parse().ok()).as_ref()
            != Some(fence)
        {
            self.move_fence(folder, fence)?;
        }
        Ok((controllers, Some(fence.clone())))
    }

    /// The kernel would narrow a placement that the new fence cuts, and say nothing.
    fn move_fence(&self, folder: &Path, fence: &CpuSet) -> Result<()> {
        if let Self::V1 { .. } = self {
            make(folder)?;
            write(folder, "cpuset.mems", read(&folder.join(".."), "cpuset.mems")?)?;
        }
        let placement = |leaf: &Leaf| {
            read(&folder.join(&leaf.name), "cpuset.cpus").ok()?.parse::<CpuSet>().ok()
        };
        if let Some(cut) =
            self.leaves().iter().filter_map(placement).find(|cpus| !cpus.is_within(fence))
        {
            return Err(Error::invalid(format_args!(
                "cpu_fence cannot shrink to {fence} while a VM is placed on {cut}; stop that VM first"
            )));
        }
        write(folder, "cpuset.cpus", fence)
    }
}

/// Returns the controllers that the children of `folder` have.
fn enable_controllers(folder: &Path) -> Result<String> {
    match read(folder, "cgroup.subtree_control") {
        Ok(enabled) if lists(&enabled, "cpu") => return Ok(enabled),
        _ => make(folder)?,
    };
    for level in [folder.parent().expect("a cgroup that we make has a parent"), folder] {
        let (offered, enabled) =
            (read(level, "cgroup.controllers")?, read(level, "cgroup.subtree_control")?);
        let wanted =
            CONTROLLERS.iter().filter(|name| lists(&offered, name) && !lists(&enabled, name));
        let wanted: Vec<_> = wanted.map(|name| format!("+{name}")).collect();
        if !wanted.is_empty() {
            write(level, "cgroup.subtree_control", wanted.join(" "))?;
        }
    }
    read(folder, "cgroup.subtree_control")
}

pub(super) fn lists(controllers: &str, name: &str) -> bool {
    controllers.split_whitespace().any(|controller| controller == name)
}

pub(super) fn no_cpuset(what: &str) -> Error {
    let fix = "add cpuset to Delegate= of user@.service";
    Error::invalid(format_args!("{what} needs the cpuset controller, which this user lacks; {fix}"))
}
