//! What a VM is, as its record and its snapshots both describe it.

use std::ops::RangeInclusive;

use ramet_core::Name;
use ramet_hypervisor::CpuModel;
use ramet_memory::Layout;
use ramet_protocol::control::Defaults;
use serde::{Deserialize, Serialize};

pub const MAX_VCPUS: u8 = 32;
/// In bytes.
pub const DISK_SIZES: RangeInclusive<u64> = 16 << 20..=4 << 40;

/// It is fixed at boot, except that restores may grow its RAM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub vcpus: u8,
    pub cpu_model: CpuModel,
    pub layout: Layout,
    pub boot: BootFiles,
    pub guest: GuestKind,
}

/// What a cold boot needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootFiles {
    pub kernel: Name,
    pub initrd: Option<Name>,
    pub cmdline: String,
    /// Whether a cold boot may take whichever kernel and agent Ramet has by then.
    pub stock: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GuestKind {
    /// Any kernel, with COM1 and nothing else.
    Bare,
    /// Linux, with Ramet's agent, a disk and the other virtio devices.
    Linux(Linux),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Linux {
    pub image: String,
    pub defaults: Defaults,
    pub disk_pages: u64,
    /// The version of its agent's protocol.
    pub protocol: u32,
}

impl Spec {
    pub fn linux(&self) -> Option<&Linux> {
        match &self.guest {
            GuestKind::Bare => None,
            GuestKind::Linux(linux) => Some(linux),
        }
    }

    pub fn is_bare(&self) -> bool {
        matches!(self.guest, GuestKind::Bare)
    }

    /// The name of its image, made safe to print.
    pub fn image(&self) -> Option<String> {
        self.linux().map(|linux| ramet_protocol::printable(&linux.image))
    }

    pub fn disk_pages(&self) -> u64 {
        self.linux().map_or(0, |linux| linux.disk_pages)
    }
}

impl BootFiles {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        [&self.kernel].into_iter().chain(&self.initrd)
    }
}
