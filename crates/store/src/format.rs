//! The stored form of what manifests and VM records have in common.
//!
//! Postcard encodes fields by position, so a type here is frozen once it has been released, and is
//! built only from others like it. The types that the program works with can then change freely. To
//! store something new, add a type with the next version, and convert the previous one to it.

use ramet_core::{Id, Name};
use ramet_hypervisor::{CpuModel, Feature, Platform};
use ramet_memory::{Attributes, Layout, Zone};
use ramet_protocol::control::Defaults;
use ramet_snapshot::{Section, Sections};
use serde::{Deserialize, Serialize};

use crate::layers::{Layers, Pages};
use crate::spec::{BootFiles, GuestKind, Linux, Spec};

#[derive(Serialize, Deserialize)]
pub struct SpecV1 {
    vcpus: u8,
    layout: LayoutV1,
    kernel: Name,
    initrd: Option<Name>,
    cmdline: String,
    stock: bool,
    linux: Option<LinuxV1>,
}

impl From<&Spec> for SpecV1 {
    fn from(spec: &Spec) -> Self {
        let BootFiles { kernel, initrd, cmdline, stock } = spec.boot.clone();
        let layout = spec.layout.clone().into();
        let linux = spec.linux().cloned().map(Into::into);
        Self { vcpus: spec.vcpus, layout, kernel, initrd, cmdline, stock, linux }
    }
}

/// The CPU model is not in it. See [`cpu_model_in`].
impl From<SpecV1> for Spec {
    fn from(stored: SpecV1) -> Self {
        let SpecV1 { vcpus, layout, kernel, initrd, cmdline, stock, linux } = stored;
        Self {
            vcpus,
            cpu_model: CpuModel::Host,
            layout: layout.into(),
            boot: BootFiles { kernel, initrd, cmdline, stock },
            guest: linux.map_or(GuestKind::Bare, |linux| GuestKind::Linux(linux.into())),
        }
    }
}

/// The name of the model that a cold boot takes, in a section beside the one with the [`SpecV1`].
#[derive(Serialize, Deserialize)]
struct CpuModelV1(String);

impl Section for CpuModelV1 {
    const KIND: &'static str = "cpu-model";
    const VERSION: u32 = 1;
}

pub fn put_cpu_model(model: CpuModel, sections: &mut Sections) {
    sections.put(&CpuModelV1(model.to_string()));
}

/// The first release stored none, and had only the host's.
pub fn cpu_model_in(sections: &Sections) -> ramet_snapshot::Result<CpuModel> {
    let Some(CpuModelV1(name)) = sections.find()? else { return Ok(CpuModel::Host) };
    name.parse().map_err(|why| ramet_snapshot::Error::Damaged(format!("its CPU model {why}")))
}

#[derive(Serialize, Deserialize)]
struct LayoutV1 {
    zones: Vec<ZoneV1>,
    attributes: AttributesV1,
    thp: bool,
    added: u64,
    capacity: u64,
}

impl From<Layout> for LayoutV1 {
    fn from(Layout { zones, attributes, thp, added, capacity }: Layout) -> Self {
        let zones = zones.into_iter().map(Into::into).collect();
        Self { zones, attributes: attributes.into(), thp, added, capacity }
    }
}

impl From<LayoutV1> for Layout {
    fn from(LayoutV1 { zones, attributes, thp, added, capacity }: LayoutV1) -> Self {
        let zones = zones.into_iter().map(Into::into).collect();
        Self { zones, attributes: attributes.into(), thp, added, capacity }
    }
}

#[derive(Serialize, Deserialize)]
struct ZoneV1 {
    id: String,
    bytes: u64,
    attributes: AttributesV1,
    numa_node: Option<u16>,
}

impl From<Zone> for ZoneV1 {
    fn from(Zone { id, bytes, attributes, numa_node }: Zone) -> Self {
        Self { id, bytes, attributes: attributes.into(), numa_node }
    }
}

impl From<ZoneV1> for Zone {
    fn from(ZoneV1 { id, bytes, attributes, numa_node }: ZoneV1) -> Self {
        Self { id, bytes, attributes: attributes.into(), numa_node }
    }
}

#[derive(Serialize, Deserialize)]
struct AttributesV1 {
    shared: bool,
    hugepages: bool,
    mergeable: bool,
    reserve: bool,
}

impl From<Attributes> for AttributesV1 {
    fn from(Attributes { shared, hugepages, mergeable, reserve }: Attributes) -> Self {
        Self { shared, hugepages, mergeable, reserve }
    }
}

impl From<AttributesV1> for Attributes {
    fn from(AttributesV1 { shared, hugepages, mergeable, reserve }: AttributesV1) -> Self {
        Self { shared, hugepages, mergeable, reserve }
    }
}

#[derive(Serialize, Deserialize)]
struct LinuxV1 {
    image: String,
    env: Vec<String>,
    entrypoint: Vec<String>,
    cmd: Vec<String>,
    workdir: Option<String>,
    user: Option<String>,
    disk_pages: u64,
    protocol: u32,
}

impl From<Linux> for LinuxV1 {
    fn from(Linux { image, defaults, disk_pages, protocol }: Linux) -> Self {
        let Defaults { env, entrypoint, cmd, workdir, user } = defaults;
        Self { image, env, entrypoint, cmd, workdir, user, disk_pages, protocol }
    }
}

impl From<LinuxV1> for Linux {
    fn from(stored: LinuxV1) -> Self {
        let LinuxV1 { image, env, entrypoint, cmd, workdir, user, disk_pages, protocol } = stored;
        let defaults = Defaults { env, entrypoint, cmd, workdir, user };
        Self { image, defaults, disk_pages, protocol }
    }
}

#[derive(Serialize, Deserialize)]
pub struct PlatformV1 {
    hypervisor: String,
    vendor: String,
    address_bits: u8,
    /// The name of each CPUID register, and its bits.
    features: Vec<(String, u32)>,
}

impl From<&Platform> for PlatformV1 {
    fn from(platform: &Platform) -> Self {
        let Platform { hypervisor, vendor, address_bits, features } = platform.clone();
        let features = features.into_iter().map(|Feature { register, bits }| (register, bits));
        Self { hypervisor, vendor, address_bits, features: features.collect() }
    }
}

impl From<PlatformV1> for Platform {
    fn from(PlatformV1 { hypervisor, vendor, address_bits, features }: PlatformV1) -> Self {
        let features = features.into_iter().map(|(register, bits)| Feature { register, bits });
        Self { hypervisor, vendor, address_bits, features: features.collect() }
    }
}

#[derive(Serialize, Deserialize)]
pub struct PagesV1 {
    ram: Vec<Id>,
    disk: Vec<Id>,
}

impl From<&Pages> for PagesV1 {
    fn from(pages: &Pages) -> Self {
        Self { ram: pages.ram.0.clone(), disk: pages.disk.0.clone() }
    }
}

impl From<PagesV1> for Pages {
    fn from(PagesV1 { ram, disk }: PagesV1) -> Self {
        Self { ram: Layers(ram), disk: Layers(disk) }
    }
}
