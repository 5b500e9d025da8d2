//! What this host's KVM offers.

use std::fs::File;
use std::io::{ErrorKind, Write};

use ramet_hypervisor::kvm::Kvm;
use ramet_hypervisor::{Hypervisor, Platform};
use ramet_snapshot::{Section, Sections};
use serde::{Deserialize, Serialize};

use super::Local;

use super::store::Folder;
use crate::error::Context;
use crate::{Error, Result};

const FILE: &str = "facts";
const USE_EMULATION: &str = "to try Ramet here, run `ramet host use emulated`";

/// Asking KVM takes a millisecond, so the answer is kept until the host reboots.
#[derive(Debug, Serialize, Deserialize)]
pub struct Facts {
    boot_id: String,
    pub platform: Platform,
    pub two_level_paging: bool,
}

impl Section for Facts {
    const KIND: &'static str = "facts";
    const VERSION: u32 = 1;
}

impl Local {
    pub(super) fn facts(&self) -> Result<&Facts> {
        if let Some(facts) = self.facts.get() {
            return Ok(facts);
        }
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .cannot("read the boot id")?;
        let stored = std::fs::read(self.config.home.join(FILE)).ok();
        let stored =
            stored.and_then(|bytes| Sections::from_bytes(&bytes).ok()?.get::<Facts>().ok());
        let facts = match stored.filter(|facts| facts.boot_id == boot_id) {
            Some(facts) => facts,
            None => self.learn(boot_id)?,
        };
        Ok(self.facts.get_or_init(|| facts))
    }

    fn learn(&self, boot_id: String) -> Result<Facts> {
        let two_level_paging = Kvm::host_has_two_level_paging();
        let platform =
            Kvm::new(open_kvm()?.into(), two_level_paging).platform().cannot("use KVM")?;
        let (facts, mut sections) =
            (Facts { boot_id, platform, two_level_paging }, Sections::default());
        sections.put(&facts);
        let store = || -> ramet_snapshot::Result<()> {
            let home = Folder::open(self.config.home.clone())?;
            let mut file = home.scratch()?;
            file.write_all(&sections.to_bytes()?)?;
            home.remove_file(FILE)?;
            Ok(home.adopt(&file, FILE)?)
        };
        store().cannot(format_args!("write to {}", self.config.home.display()))?;
        Ok(facts)
    }
}

pub fn open_kvm() -> Result<File> {
    File::options().read(true).write(true).open("/dev/kvm").map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => {
                "run `sudo usermod -aG kvm $USER` and log in again".into()
            }
            _ if has_hardware_virtualization() => {
                "load kvm_intel or kvm_amd, or pass the device in".into()
            }
            _ => format!("this CPU offers no hardware virtualization; {USE_EMULATION}"),
        };
        Error::failed(format_args!("cannot open /dev/kvm: {error}; {fix}"))
    })
}

/// Whether the CPU offers VT-x or AMD-V. Without them, KVM runs only small bare guests.
pub fn has_hardware_virtualization() -> bool {
    use std::arch::x86_64::__cpuid;
    __cpuid(1).ecx >> 5 & 1 == 1 || __cpuid(0x8000_0001).ecx >> 2 & 1 == 1
}

pub fn check_linux_guests() -> Result<()> {
    if !has_hardware_virtualization() {
        let cause = "this CPU offers no hardware virtualization, which the stock kernel needs";
        return Err(Error::failed(format_args!("{cause}; {USE_EMULATION}")));
    }
    open_kvm().map(drop)
}
