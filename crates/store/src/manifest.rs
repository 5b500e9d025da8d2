//! What a snapshot says about itself: which VM it is of, and which layers it is made of.

use std::time::SystemTime;

use ramet_core::{Id, Name};
use ramet_hypervisor::Platform;
#[cfg(target_os = "linux")]
use ramet_hypervisor::kvm::HostCpu;
use ramet_snapshot::{PAGE, Section, Sections};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::format::{PagesV1, PlatformV1, SpecV1, cpu_model_in, put_cpu_model};
use crate::layers::{MAX_LAYERS, Pages};
use crate::spec::{DISK_SIZES, MAX_VCPUS, Spec};

/// The file that holds a snapshot's [`Sections`].
pub const MANIFEST: &str = "manifest";

#[derive(Clone, Debug)]
pub struct Manifest {
    pub id: Id,
    pub created: SystemTime,
    pub parent: Option<Name>,
    pub spec: Spec,
    /// The host that its guest booted on.
    pub platform: Platform,
    pub pages: Pages,
    pub stored_bytes: u64,
    pub pause_us: u64,
    /// Whether RAM is too scattered over its layers to be mapped from them.
    pub flatten: bool,
}

/// Frozen, as the types in [`crate::format`] are.
#[derive(Serialize, Deserialize)]
struct ManifestV1 {
    id: Id,
    created: SystemTime,
    parent: Option<Name>,
    spec: SpecV1,
    platform: PlatformV1,
    pages: PagesV1,
    stored_bytes: u64,
    pause_us: u64,
    flatten: bool,
}

impl Section for ManifestV1 {
    const KIND: &'static str = "snapshot";
    const VERSION: u32 = 1;
}

impl Manifest {
    /// It may have been imported, so nothing in it is taken on trust.
    pub fn from_sections(sections: &Sections) -> Result<Self> {
        let stored: ManifestV1 = sections.get().cannot("use the snapshot")?;
        let cpu_model = cpu_model_in(sections).cannot("use the snapshot")?;
        let manifest = Self {
            id: stored.id,
            created: stored.created,
            parent: stored.parent,
            spec: Spec { cpu_model, ..stored.spec.into() },
            platform: stored.platform.into(),
            pages: stored.pages.into(),
            stored_bytes: stored.stored_bytes,
            pause_us: stored.pause_us,
            flatten: stored.flatten,
        };
        manifest.check_limits()?;
        Ok(manifest)
    }

    pub fn put_into(&self, sections: &mut Sections) {
        put_cpu_model(self.spec.cpu_model, sections);
        sections.put(&ManifestV1 {
            id: self.id,
            created: self.created,
            parent: self.parent.clone(),
            spec: (&self.spec).into(),
            platform: (&self.platform).into(),
            pages: (&self.pages).into(),
            stored_bytes: self.stored_bytes,
            pause_us: self.pause_us,
            flatten: self.flatten,
        });
    }

    /// `state` is that of its snapshot.
    #[cfg(target_os = "linux")]
    pub fn check_runs_on(&self, here: &HostCpu, state: &Sections) -> Result<()> {
        match here.lacks(&self.platform, state) {
            Ok(missing) => self.check_nothing_missing(missing),
            Err(why) => Err(Error::Invalid(format!("cannot use the snapshot: {why}"))),
        }
    }

    /// `missing` is what its guest relies on, and this host's hypervisor lacks.
    pub fn check_nothing_missing(&self, mut missing: Vec<String>) -> Result<()> {
        if let Some(linux) = self.spec.linux()
            && linux.protocol > ramet_protocol::VERSION
        {
            missing.push(format!("a Ramet with agent protocol {}", linux.protocol));
        }
        if missing.is_empty() {
            return Ok(());
        }
        let missing = ramet_protocol::printable(&missing.join(", "));
        Err(Error::Invalid(format!("this host cannot run the snapshot, which needs {missing}")))
    }

    fn check_limits(&self) -> Result<()> {
        let Self { spec, pages, .. } = self;
        if let Err(why) = spec.layout.check() {
            return Err(Error::Invalid(format!("cannot use the snapshot: {why}")));
        }
        let vcpus_fit = (1..=MAX_VCPUS).contains(&spec.vcpus);
        let disk_fits =
            spec.is_bare() || DISK_SIZES.contains(&spec.disk_pages().saturating_mul(PAGE));
        let layers_fit = pages.ram.0.len().max(pages.disk.0.len()) <= MAX_LAYERS;
        if !(vcpus_fit && disk_fits && layers_fit) {
            let why = "the snapshot's vCPUs, disk or layers are past Ramet's limits";
            return Err(Error::Invalid(why.into()));
        }
        Ok(())
    }
}
