//! What a new VM is: its hardware, and what it boots.

use std::path::PathBuf;

use ramet_core::{Error, Result, Setting};
use ramet_hypervisor::CpuModel;
use ramet_memory::{Attributes, Layout, LayoutError, Zone};
use ramet_store::{BootFiles, DISK_SIZES, GuestKind, MAX_VCPUS, Spec};

use crate::config::Config;

const DEFAULT_MEMORY: u64 = 512 << 20;

/// The hardware of a VM, which is fixed at boot and kept in its snapshots. Sizes are in bytes.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// From 1 to 32. The default is 1.
    pub cpus: Option<u8>,
    /// The default is [`Config::cpu_model`].
    pub cpu_model: Option<CpuModel>,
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
            return Err(Error::bad_setting(Setting::Disk, "must be from 16 MiB to 4 TiB"));
        }
        self.vcpus().and(self.layout()).map(drop)
    }

    pub(crate) fn spec(&self, config: &Config, boot: BootFiles, guest: GuestKind) -> Result<Spec> {
        let cpu_model = self.cpu_model(config);
        Ok(Spec { vcpus: self.vcpus()?, cpu_model, layout: self.layout()?, boot, guest })
    }

    pub(crate) fn cpu_model(&self, config: &Config) -> CpuModel {
        self.cpu_model.unwrap_or(config.cpu_model)
    }

    pub(crate) fn vcpus(&self) -> Result<u8> {
        let vcpus = self.cpus.unwrap_or(1);
        Error::check_range(Setting::Cpus, vcpus.into(), 1..=MAX_VCPUS.into()).map(|_| vcpus)
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        let zoned = self.zones.iter().map(|zone| zone.bytes).reduce(u64::saturating_add);
        if self.memory.zip(zoned).is_some_and(|(memory, zoned)| memory != zoned) {
            return Err(Error::bad_setting(
                Setting::Memory,
                "must be the sum of the zones, or be left out",
            ));
        }
        let mut layout = Layout::plain(self.memory.or(zoned).unwrap_or(DEFAULT_MEMORY));
        if zoned.is_some() {
            layout.zones.clone_from(&self.zones);
        }
        layout.attributes = self.attributes;
        layout.thp = self.thp.unwrap_or(layout.thp);
        layout.capacity = self.max_memory.unwrap_or(layout.capacity);
        layout.check().map_err(|error| match error {
            LayoutError::Capacity => Error::bad_setting(
                Setting::MaxMemory,
                "must be the memory size plus a multiple of 128 MiB, and at most 64 GiB",
            ),
            other => Error::invalid(other),
        })?;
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
