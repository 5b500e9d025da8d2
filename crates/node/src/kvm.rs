//! What this host's KVM offers.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use ramet_core::{Advice, Context, Error, Result};
use ramet_hypervisor::kvm::{HostCpu, Kvm};
use ramet_snapshot::{Section, Sections};
use serde::{Deserialize, Serialize};

const CACHE_FILE: &str = "kvm-facts.cache";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KvmFacts {
    pub cpu: HostCpu,
    pub two_level_paging: bool,
}

/// Asking KVM takes milliseconds, so the answer is kept until the host reboots or Ramet changes.
#[derive(Serialize, Deserialize)]
struct Cached {
    boot_id: String,
    ramet_version: String,
    facts: KvmFacts,
}

impl Section for Cached {
    const KIND: &'static str = "facts";
    const VERSION: u32 = 3;
}

impl KvmFacts {
    pub fn query() -> Result<Self> {
        let two_level_paging = Kvm::host_has_two_level_paging();
        let cpu = Kvm::new(open_kvm()?.into(), two_level_paging).host_cpu().cannot("use KVM")?;
        Ok(Self { cpu, two_level_paging })
    }

    /// The facts that `home` has cached, or else those that `query` gives.
    pub(crate) fn cached_in(
        home: &Path,
        boot_id: &str,
        query: impl FnOnce() -> Result<Self>,
    ) -> Result<Self> {
        let ramet_version = env!("CARGO_PKG_VERSION");
        if let Ok(cached) = read_cache(home)
            && cached.boot_id == boot_id
            && cached.ramet_version == ramet_version
        {
            return Ok(cached.facts);
        }
        let cached = Cached {
            boot_id: boot_id.into(),
            ramet_version: ramet_version.into(),
            facts: query()?,
        };
        if let Err(error) = write_cache(home, &cached) {
            tracing::debug!("cannot cache what KVM offers: {error}");
        }
        Ok(cached.facts)
    }
}

fn read_cache(home: &Path) -> ramet_snapshot::Result<Cached> {
    Sections::from_bytes(&std::fs::read(home.join(CACHE_FILE))?)?.get()
}

fn write_cache(home: &Path, cached: &Cached) -> ramet_snapshot::Result<()> {
    let mut sections = Sections::default();
    sections.put(cached);
    // A reader that comes in between finds a wrong checksum, and asks KVM itself.
    let path = home.join(CACHE_FILE);
    _ = std::fs::remove_file(&path);
    Ok(File::create_new(path)?.write_all(&sections.to_bytes()?)?)
}

pub fn open_kvm() -> Result<File> {
    File::options().read(true).write(true).open("/dev/kvm").map_err(|error| {
        let failure = Error::failed(format_args!("cannot open /dev/kvm: {error}"));
        if error.kind() == io::ErrorKind::PermissionDenied {
            failure.append("; run `sudo usermod -aG kvm $USER` and log in again (in a container, add the device's group)")
        } else if has_hardware_virtualization() {
            failure.append("; load kvm_intel or kvm_amd, or start the container with --device /dev/kvm")
        } else {
            failure
                .append("; this CPU offers no hardware virtualization")
                .advise(Advice::UseEmulatedHost)
        }
    })
}

/// Whether the CPU offers VT-x or AMD-V. Without them, KVM runs only small bare guests.
pub fn has_hardware_virtualization() -> bool {
    use std::arch::x86_64::__cpuid;
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    __cpuid(1).ecx & VMX != 0 || __cpuid(0x8000_0001).ecx & SVM != 0
}

/// Whether this machine can run the stock kernel.
pub fn check_linux_guests() -> Result<()> {
    if !has_hardware_virtualization() {
        let cause = "this CPU offers no hardware virtualization, which the stock kernel needs";
        return Err(Error::failed(cause).advise(Advice::UseEmulatedHost));
    }
    open_kvm().map(drop)
}
