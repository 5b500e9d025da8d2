//! What is known of a VM, which its folder keeps.

use std::time::SystemTime;

use ramet_cgroup::{Cgroup, VmSize};
use ramet_core::{Id, Name};
use ramet_hypervisor::Platform;
use ramet_net::Port;
use ramet_store::{Layers, Pages, Spec};
use ramet_vmm::stopwatch::Timings;

use crate::info::RestoreInfo;
use crate::options::Grants;
use crate::state::{Lifetime, State};

#[derive(Clone, Debug)]
pub struct Record {
    /// Counts changes.
    pub serial: u64,
    /// Names its cgroup.
    pub id: Id,
    /// Only [`LockedVm::transition`](crate::locked::LockedVm::transition) changes it.
    pub state: State,
    pub reason: Option<String>,
    pub lifetime: Lifetime,
    pub created: SystemTime,
    pub spec: Spec,
    /// The host that its guest last booted on.
    pub platform: Platform,
    pub grants: Grants,
    /// The cgroup of its VMM, or why it has none.
    pub cgroup: Result<Cgroup, String>,
    /// The [`ramet_protocol::ipc::VERSION`] of its VMM.
    pub vmm_version: u32,
    /// Whether its VMM is under Landlock.
    pub landlock: bool,
    /// What lies under its disk's overlay.
    pub disk: Layers,
    /// What its VMM was restored from: a snapshot, a fork's capture, or its own hibernation.
    pub restored_from: Option<Ancestor>,
    /// What its next snapshot is a difference from, if it has not just booted.
    pub parent: Option<(Ancestor, Pages)>,
    pub generation: Id,
    pub restore: Option<RestoreInfo>,
    pub timings: Timings,
    /// Where its ports are bound, or were last.
    pub ports: Vec<Port>,
    /// The snapshot that it was cloned from or last restored to, whatever has happened to it since.
    pub cloned_from: Option<Id>,
    /// The clones that it is being made with: all of them, or none. See [`crate::group`].
    pub group: Option<Id>,
    /// While it is hibernating, whether it was paused before.
    pub was_paused: bool,
    /// What it wrote to its disk before it was hibernated, which still counts against its limit.
    pub hibernated_disk_bytes: u64,
    /// While it is stopped, how long its overlay file is. The overlay's bitmap is at the end.
    pub overlay_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ancestor {
    pub id: Id,
    /// The nearest that is a published snapshot.
    pub name: Option<Name>,
}

impl Record {
    /// For a VM that is being created, and has been granted nothing yet.
    pub fn new(spec: Spec, platform: Platform, lifetime: Lifetime) -> Self {
        Self {
            serial: 0,
            id: Id::random(),
            state: State::Creating,
            reason: None,
            lifetime,
            created: SystemTime::now(),
            spec,
            platform,
            grants: Grants::default(),
            cgroup: Err(String::new()),
            vmm_version: ramet_protocol::ipc::VERSION,
            landlock: false,
            disk: Layers::default(),
            restored_from: None,
            parent: None,
            generation: Id::random(),
            restore: None,
            timings: Vec::new(),
            ports: Vec::new(),
            cloned_from: None,
            group: None,
            was_paused: false,
            hibernated_disk_bytes: 0,
            overlay_bytes: None,
        }
    }

    /// Whether it has a disk that must be found again after a power cut.
    pub fn has_lasting_disk(&self) -> bool {
        !self.spec.is_bare() && self.lifetime == Lifetime::Lasting
    }

    pub fn size(&self) -> VmSize {
        VmSize { vcpus: self.spec.vcpus, memory_bytes: self.spec.layout.bytes() }
    }

    /// The layer files that the VM needs links to.
    pub fn layer_names(&self) -> Vec<String> {
        let parent = self.parent.iter().flat_map(|(_, pages)| pages.file_names());
        self.disk.file_names().chain(parent).collect()
    }
}
