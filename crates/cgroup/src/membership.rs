//! Which cgroups this process is in, and whether they are a container's.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Where a container's processes are moved to. A cgroup that has processes cannot pass controllers on.
pub const LEAF: &str = "ramet-leaf";
/// The kernel gives the namespaces that it boots with these inode numbers.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
const INITIAL_CGROUP_NAMESPACE: u64 = 0xefff_fffb;

#[derive(Clone, Debug, Default)]
pub struct Membership {
    /// The text of `/proc/self/cgroup`.
    pub list: String,
    pub has_pid_namespace: bool,
    pub has_cgroup_namespace: bool,
}

impl Membership {
    pub fn of_this_process() -> Self {
        let is_other_than = |kind: &str, initial| {
            let namespace = std::fs::metadata(format!("/proc/self/ns/{kind}"));
            namespace.is_ok_and(|namespace| namespace.ino() != initial)
        };
        Self {
            list: std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default(),
            has_pid_namespace: is_other_than("pid", INITIAL_PID_NAMESPACE),
            has_cgroup_namespace: is_other_than("cgroup", INITIAL_CGROUP_NAMESPACE),
        }
    }

    /// Its cgroup in the hierarchy of a v1 controller or, for `""`, in v2. The top is empty.
    pub fn path(&self, controller: &str) -> Option<&Path> {
        self.list.lines().find_map(|line| {
            let (_, rest) = line.split_once(':')?;
            let (controllers, path) = rest.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
        })
    }

    /// Whether it is in a container that is shown more cgroups than its own, as a privileged pod is.
    pub fn sees_past_its_container(&self) -> bool {
        let is_named_by_an_engine = ["kubepods", "/docker/", "/docker-", "/libpod-"]
            .iter()
            .any(|name| self.list.contains(name));
        is_named_by_an_engine || (self.has_pid_namespace && !self.has_cgroup_namespace)
    }

    /// The highest folder under `mount` that is ours to use: all of it, or our container's part.
    pub fn subtree(&self, mount: &Path, controller: &str) -> Option<PathBuf> {
        let sees_past = self.sees_past_its_container();
        if !sees_past && !self.has_cgroup_namespace {
            return Some(mount.into());
        }
        // What is mounted need not be what the paths start from, so look for ourselves in it.
        let pid = std::process::id().to_string();
        let holds_us = |folder: &PathBuf| {
            let processes = std::fs::read_to_string(folder.join("cgroup.procs"));
            processes.is_ok_and(|processes| processes.lines().any(|line| line == pid))
        };
        let expected = mount.join(self.path(controller)?);
        let own = [expected, mount.join(LEAF), mount.into()].into_iter().find(holds_us)?;
        match own.parent() {
            _ if !sees_past => Some(mount.into()),
            Some(container) if own.ends_with(LEAF) => Some(container.into()),
            _ => Some(own.components().collect()),
        }
    }
}
