//! What a caller chooses when it starts a VM.

use std::path::PathBuf;

use ramet_memory::{Attributes, Layout, RestoreMode, Zone};
use serde::{Deserialize, Serialize};

use crate::cpu::within;
use crate::local::DISK_SIZES;
use crate::{CpuLimits, Error, Name, Policy, Port, Result};

const DEFAULT_MEMORY: u64 = 512 << 20;

/// The hardware of a VM, which is fixed at boot and kept in its snapshots. Sizes are in bytes.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// From 1 to 32. The default is 1.
    pub cpus: Option<u8>,
    /// From 64 MiB to 64 GiB. The default is 512 MiB, or the sum of the zones.
    pub memory: Option<u64>,
    /// The most that clones can grow to. The default is no growth.
    pub max_memory: Option<u64>,
    /// The default is the size of the image plus 8 GiB. It takes room only as it is written.
    pub disk: Option<u64>,
    /// What backs all of RAM.
    pub attributes: Attributes,
    /// Whether RAM uses transparent huge pages. The default is yes.
    pub thp: Option<bool>,
    /// Divides RAM into parts with attributes of their own.
    pub zones: Vec<Zone>,
}

impl Shape {
    /// Comes before anything is fetched or built for it.
    pub(crate) fn check(&self) -> Result<()> {
        if self.disk.is_some_and(|size| !DISK_SIZES.contains(&size)) {
            return Err(Error::invalid("--disk must be from 16 MiB to 4 TiB"));
        }
        self.vcpus().and(self.layout()).map(drop)
    }

    pub(crate) fn vcpus(&self) -> Result<u8> {
        let vcpus = self.cpus.unwrap_or(1);
        within("--cpus", vcpus.into(), 1..=ramet_vmm::machine::MAX_VCPUS.into()).map(|_| vcpus)
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        let zoned = self.zones.iter().map(|zone| zone.bytes).reduce(u64::saturating_add);
        if self.memory.zip(zoned).is_some_and(|(memory, zoned)| memory != zoned) {
            return Err(Error::invalid("--memory must be the sum of the zones, or be left out"));
        }
        let mut layout = Layout::plain(self.memory.or(zoned).unwrap_or(DEFAULT_MEMORY));
        if zoned.is_some() {
            layout.zones.clone_from(&self.zones);
        }
        layout.attributes = self.attributes;
        layout.thp = self.thp.unwrap_or(layout.thp);
        layout.capacity = self.max_memory.unwrap_or(layout.capacity);
        layout.check().map_err(Error::invalid)?;
        Ok(layout)
    }
}

/// What a VM boots.
#[derive(Clone, Debug)]
pub enum Guest {
    /// Linux, with Ramet's agent and a disk made from an image.
    Linux {
        /// `builtin`, a reference to a registry, or a path.
        image: String,
        /// In place of the distribution's kernel. It needs the virtio drivers built in.
        kernel: Option<PathBuf>,
    },
    /// Any PVH kernel, with COM1 and nothing else.
    Bare {
        /// An ELF file or a bzImage.
        kernel: PathBuf,
        /// Passed as the first PVH module.
        initrd: Option<PathBuf>,
        /// The kernel's command line.
        cmdline: String,
    },
}

/// What the host grants a VM. It never comes from a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grants {
    /// Its share of the host's CPUs.
    pub cpu: CpuLimits,
    /// What it may reach. The default is no network.
    pub network: Option<Policy>,
    /// Ports that lead into it, with a network or without.
    pub ports: Vec<Port>,
    /// How much of the host's disk it may fill.
    pub disk: crate::DiskLimits,
}

impl Grants {
    /// These grants, and for what they leave out those of `kept`.
    pub(crate) fn or(self, kept: Self) -> Self {
        let ports = if self.ports.is_empty() { kept.ports } else { self.ports };
        Self {
            cpu: self.cpu.or(kept.cpu),
            network: self.network.or(kept.network),
            ports,
            disk: if self.disk == Default::default() { kept.disk } else { self.disk },
        }
    }
}

/// How a snapshot becomes a running VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RestoreOptions {
    /// How memory is loaded.
    pub mode: RestoreMode,
    /// Fails where `mode` would fall back to another.
    pub strict: bool,
    /// With [`RestoreMode::Copy`], allocates all of RAM before the guest runs.
    pub prefault: bool,
    /// Grows RAM to this many bytes, within what the VM booted with room for.
    pub memory: Option<u64>,
    /// What the host grants it.
    pub grants: Grants,
}

impl RestoreOptions {
    /// For a new VM, before anything is fetched or built for it.
    pub(crate) fn check(&self, vcpus: u8) -> Result<()> {
        self.check_mode()?;
        self.grants.cpu.policy(vcpus).map(drop)
    }

    pub(crate) fn check_mode(&self) -> Result<()> {
        if self.prefault && self.mode != RestoreMode::Copy {
            return Err(Error::invalid("--prefault needs --restore-mode copy"));
        }
        Ok(())
    }
}

/// The clones to make.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Clones {
    /// One, with this name.
    Named(Name),
    /// This many, with names made up for them.
    Count(u32),
    /// One for each of these names.
    Each(Vec<Name>),
}

impl Clones {
    pub(crate) fn names(self, stem: &Name) -> Result<Vec<Name>> {
        match self {
            Self::Named(name) => Ok(vec![name]),
            Self::Each(names) => {
                within("the number of clones", names.len() as u64, 1..=4096).map(|_| names)
            }
            Self::Count(count) => {
                within("the number of clones", count.into(), 1..=4096)?;
                Ok((0..count).map(|_| Name::generate(stem.as_str())).collect())
            }
        }
    }
}
