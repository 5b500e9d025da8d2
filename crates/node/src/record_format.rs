//! The stored forms of a VM's record. They are frozen, as those in [`ramet_store::format`] are.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use ramet_cgroup::{Cgroup, CpuLimits, CpuSet, Hierarchy};
use ramet_core::{Id, Name};
use ramet_devices::DiskLimits;
use ramet_memory::RestoreMode;
use ramet_net::{Policy, Port, Rule};
use ramet_snapshot::{EarlierSection, Section, Sections};
use ramet_store::Layers;
use ramet_store::format::{PagesV1, PlatformV1, SpecV1, cpu_model_in, put_cpu_model};
use serde::{Deserialize, Serialize};

use crate::info::RestoreInfo;
use crate::options::Grants;
use crate::record::{Ancestor, Record};
use crate::state::{Lifetime, State};

const KIND: &str = "vm";

pub fn encode(record: &Record) -> ramet_snapshot::Result<Vec<u8>> {
    let mut sections = Sections::default();
    sections.put(&RecordV2::from(record));
    put_cpu_model(record.spec.cpu_model, &mut sections);
    sections.to_bytes()
}

/// Returns the record, and the version that it was stored with.
pub fn decode(bytes: &[u8]) -> ramet_snapshot::Result<(Record, u32)> {
    let sections = Sections::from_bytes(bytes)?;
    let mut record: Record = sections.get::<RecordV2>()?.into();
    record.spec.cpu_model = cpu_model_in(&sections)?;
    let version = sections.versions().find(|(kind, _)| *kind == KIND).map(|(_, version)| version);
    Ok((record, version.expect("the section was found")))
}

#[derive(Serialize, Deserialize)]
struct RecordV2 {
    common: RecordV1,
    max_written_bytes: Option<u64>,
    reserve_bytes: Option<u64>,
    cloned_from: Option<Id>,
    group: Option<Id>,
    was_paused: bool,
    hibernated_disk_bytes: u64,
    overlay_bytes: Option<u64>,
}

impl Section for RecordV2 {
    const KIND: &'static str = KIND;
    const VERSION: u32 = 2;

    fn upgrade(earlier: EarlierSection) -> ramet_snapshot::Result<Self> {
        let common: RecordV1 = earlier.decode()?;
        Ok(Self {
            cloned_from: common.restored_from.as_ref().map(|(id, _)| *id),
            common,
            max_written_bytes: None,
            reserve_bytes: None,
            group: None,
            was_paused: false,
            hibernated_disk_bytes: 0,
            overlay_bytes: None,
        })
    }
}

/// A snapshot's id, and the nearest name.
type AncestorV1 = (Id, Option<Name>);
/// The host's address, and the guest's port.
type PortV1 = (SocketAddr, u16);

#[derive(Serialize, Deserialize)]
struct RecordV1 {
    serial: u64,
    id: Id,
    state: StateV1,
    reason: Option<String>,
    throwaway: bool,
    created: SystemTime,
    spec: SpecV1,
    platform: PlatformV1,
    cpu: CpuLimitsV1,
    network: Option<PolicyV1>,
    requested_ports: Vec<PortV1>,
    /// The hierarchy and the cgroup's name, which is `id` as text. Or why there is none.
    cgroup: Result<(HierarchyV1, String), String>,
    vmm_version: u32,
    landlock: bool,
    disk: Vec<Id>,
    restored_from: Option<AncestorV1>,
    parent: Option<(AncestorV1, PagesV1)>,
    generation: Id,
    restore: Option<RestoreV1>,
    timings: Vec<(String, u64)>,
    bound_ports: Vec<PortV1>,
}

impl Section for RecordV1 {
    const KIND: &'static str = KIND;
    const VERSION: u32 = 1;
}

impl From<&Record> for RecordV2 {
    fn from(record: &Record) -> Self {
        let ancestor = |Ancestor { id, name }: &Ancestor| (*id, name.clone());
        let ports = |ports: &[Port]| ports.iter().map(|port| (port.host, port.guest)).collect();
        let cgroup = |cgroup: Cgroup| (cgroup.hierarchy.into(), cgroup.id.to_string());
        let common = RecordV1 {
            serial: record.serial,
            id: record.id,
            state: record.state.into(),
            reason: record.reason.clone(),
            throwaway: record.lifetime == Lifetime::Throwaway,
            created: record.created,
            spec: (&record.spec).into(),
            platform: (&record.platform).into(),
            cpu: record.grants.cpu.clone().into(),
            network: record.grants.network.clone().map(Into::into),
            requested_ports: ports(&record.grants.ports),
            cgroup: record.cgroup.clone().map(cgroup),
            vmm_version: record.vmm_version,
            landlock: record.landlock,
            disk: record.disk.0.clone(),
            restored_from: record.restored_from.as_ref().map(ancestor),
            parent: record.parent.as_ref().map(|(parent, pages)| (ancestor(parent), pages.into())),
            generation: record.generation,
            restore: record.restore.clone().map(Into::into),
            timings: record.timings.clone(),
            bound_ports: ports(&record.ports),
        };
        Self {
            common,
            max_written_bytes: record.grants.disk.max_written_bytes,
            reserve_bytes: record.grants.disk.reserve_bytes,
            cloned_from: record.cloned_from,
            group: record.group,
            was_paused: record.was_paused,
            hibernated_disk_bytes: record.hibernated_disk_bytes,
            overlay_bytes: record.overlay_bytes,
        }
    }
}

impl From<RecordV2> for Record {
    fn from(stored: RecordV2) -> Self {
        let RecordV2 { common, max_written_bytes, reserve_bytes, .. } = stored;
        let ancestor = |(id, name)| Ancestor { id, name };
        let ports = |ports: Vec<PortV1>| {
            ports.into_iter().map(|(host, guest)| Port { host, guest }).collect()
        };
        let id = common.id;
        Self {
            serial: common.serial,
            id,
            state: common.state.into(),
            reason: common.reason,
            lifetime: if common.throwaway { Lifetime::Throwaway } else { Lifetime::Lasting },
            created: common.created,
            spec: common.spec.into(),
            platform: common.platform.into(),
            grants: Grants {
                cpu: common.cpu.into(),
                network: common.network.map(Into::into),
                ports: ports(common.requested_ports),
                disk: DiskLimits { max_written_bytes, reserve_bytes },
            },
            cgroup: common.cgroup.map(|(hierarchy, _)| Cgroup { hierarchy: hierarchy.into(), id }),
            vmm_version: common.vmm_version,
            landlock: common.landlock,
            disk: Layers(common.disk),
            restored_from: common.restored_from.map(ancestor),
            parent: common.parent.map(|(parent, pages)| (ancestor(parent), pages.into())),
            generation: common.generation,
            restore: common.restore.map(Into::into),
            timings: common.timings,
            ports: ports(common.bound_ports),
            cloned_from: stored.cloned_from,
            group: stored.group,
            was_paused: stored.was_paused,
            hibernated_disk_bytes: stored.hibernated_disk_bytes,
            overlay_bytes: stored.overlay_bytes,
        }
    }
}

#[derive(Serialize, Deserialize)]
enum StateV1 {
    Creating,
    Running,
    Paused,
    Hibernating,
    Hibernated,
    Waking,
    Stopped,
    Starting,
    Restoring,
    Quarantined,
    Removing,
}

impl From<State> for StateV1 {
    fn from(state: State) -> Self {
        match state {
            State::Creating => Self::Creating,
            State::Running => Self::Running,
            State::Paused => Self::Paused,
            State::Hibernating => Self::Hibernating,
            State::Hibernated => Self::Hibernated,
            State::Waking => Self::Waking,
            State::Stopped => Self::Stopped,
            State::Starting => Self::Starting,
            State::Restoring => Self::Restoring,
            State::Quarantined => Self::Quarantined,
            State::Removing => Self::Removing,
            State::Damaged => unreachable!("it is reported, and no transition leads to it"),
        }
    }
}

impl From<StateV1> for State {
    fn from(state: StateV1) -> Self {
        match state {
            StateV1::Creating => Self::Creating,
            StateV1::Running => Self::Running,
            StateV1::Paused => Self::Paused,
            StateV1::Hibernating => Self::Hibernating,
            StateV1::Hibernated => Self::Hibernated,
            StateV1::Waking => Self::Waking,
            StateV1::Stopped => Self::Stopped,
            StateV1::Starting => Self::Starting,
            StateV1::Restoring => Self::Restoring,
            StateV1::Quarantined => Self::Quarantined,
            StateV1::Removing => Self::Removing,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct CpuLimitsV1 {
    weight: Option<u64>,
    period_us: Option<u64>,
    quota_us: Option<u64>,
    burst_us: Option<u64>,
    /// Stored as the text that users write.
    cpus: Option<CpuSet>,
}

impl From<CpuLimits> for CpuLimitsV1 {
    fn from(CpuLimits { weight, period_us, quota_us, burst_us, cpus }: CpuLimits) -> Self {
        Self { weight, period_us, quota_us, burst_us, cpus }
    }
}

impl From<CpuLimitsV1> for CpuLimits {
    fn from(CpuLimitsV1 { weight, period_us, quota_us, burst_us, cpus }: CpuLimitsV1) -> Self {
        Self { weight, period_us, quota_us, burst_us, cpus }
    }
}

/// Rules are stored as the text that users write.
#[derive(Serialize, Deserialize)]
enum PolicyV1 {
    Public,
    Only(Vec<Rule>),
    Except { only: Option<Vec<Rule>>, deny: Vec<Rule>, unless: Vec<Rule> },
}

impl From<Policy> for PolicyV1 {
    fn from(policy: Policy) -> Self {
        match policy {
            Policy::Public => Self::Public,
            Policy::Only(rules) => Self::Only(rules),
            Policy::Except { only, deny, unless } => Self::Except { only, deny, unless },
        }
    }
}

impl From<PolicyV1> for Policy {
    fn from(policy: PolicyV1) -> Self {
        match policy {
            PolicyV1::Public => Self::Public,
            PolicyV1::Only(rules) => Self::Only(rules),
            PolicyV1::Except { only, deny, unless } => Self::Except { only, deny, unless },
        }
    }
}

#[derive(Serialize, Deserialize)]
enum HierarchyV1 {
    Unified { folder: PathBuf },
    Legacy { cpu: PathBuf, cpuset: Option<PathBuf> },
}

impl From<Hierarchy> for HierarchyV1 {
    fn from(hierarchy: Hierarchy) -> Self {
        match hierarchy {
            Hierarchy::V2 { folder } => Self::Unified { folder },
            Hierarchy::V1 { cpu, cpuset } => Self::Legacy { cpu, cpuset },
        }
    }
}

impl From<HierarchyV1> for Hierarchy {
    fn from(hierarchy: HierarchyV1) -> Self {
        match hierarchy {
            HierarchyV1::Unified { folder } => Self::V2 { folder },
            HierarchyV1::Legacy { cpu, cpuset } => Self::V1 { cpu, cpuset },
        }
    }
}

#[derive(Serialize, Deserialize)]
struct RestoreV1 {
    requested: ModeV1,
    mode: ModeV1,
    fallback: Option<String>,
    registration: String,
    rewound: bool,
}

impl From<RestoreInfo> for RestoreV1 {
    fn from(RestoreInfo { requested, mode, fallback, registration, rewound }: RestoreInfo) -> Self {
        Self { requested: requested.into(), mode: mode.into(), fallback, registration, rewound }
    }
}

impl From<RestoreV1> for RestoreInfo {
    fn from(RestoreV1 { requested, mode, fallback, registration, rewound }: RestoreV1) -> Self {
        Self { requested: requested.into(), mode: mode.into(), fallback, registration, rewound }
    }
}

#[derive(Serialize, Deserialize)]
enum ModeV1 {
    Mmap,
    OnDemand,
    Copy,
}

impl From<RestoreMode> for ModeV1 {
    fn from(mode: RestoreMode) -> Self {
        match mode {
            RestoreMode::Mmap => Self::Mmap,
            RestoreMode::OnDemand => Self::OnDemand,
            RestoreMode::Copy => Self::Copy,
        }
    }
}

impl From<ModeV1> for RestoreMode {
    fn from(mode: ModeV1) -> Self {
        match mode {
            ModeV1::Mmap => Self::Mmap,
            ModeV1::OnDemand => Self::OnDemand,
            ModeV1::Copy => Self::Copy,
        }
    }
}
