//! The processor that guests see. It is fixed at boot, for the VM and all its descendants.

use ramet_snapshot::Section;
use serde::{Deserialize, Serialize};
use windows_sys::Win32::System::Hypervisor::*;

use super::api::Api;
use super::capability::{TWO_BANKS, capability};
use super::partition::Partition;
use crate::{Error, Feature, Platform, Result};

/// Newer than windows-sys' metadata, and than some of the Windows versions that will do.
const CAPABILITY_PHYSICAL_ADDRESS_WIDTH: WHV_CAPABILITY_CODE = 0x100a;
/// The bits of `WHV_CAPABILITY_FEATURES` for local APIC emulation and XSAVE.
const NEEDED: u64 = 0b110;

/// A bit of the two banks of `WHV_PROCESSOR_FEATURES`, or of `WHV_PROCESSOR_XSAVE_FEATURES`.
#[derive(Clone, Copy)]
pub struct Flag(usize, u32);

pub const RDTSCP: Flag = Flag(0, 38);
pub const IBRS: Flag = Flag(0, 44);
pub const TSX_CONTROL: Flag = Flag(0, 62);
pub const TSC_DEADLINE: Flag = Flag(1, 17);
pub const MPX: Flag = Flag(2, 5);
pub const XSAVE_SUPERVISOR: Flag = Flag(2, 12);
pub const XFD: Flag = Flag(2, 26);

/// Features of the second bank whose state is not saved: APERF and MPERF, nested virtualization,
/// both halves of CET, `umwait`, and `TSC_ADJUST`.
const HIDDEN: u64 = 1 | 1 << 6 | 1 << 8 | 1 << 9 | 1 << 12 | 1 << 18;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CpuModel {
    vendor: WHV_PROCESSOR_VENDOR,
    address_bits: u8,
    features: [u64; 3],
    tsc_hz: u64,
}

impl Section for CpuModel {
    const KIND: &'static str = "whp-model";
    const VERSION: u32 = 1;
}

impl CpuModel {
    pub fn of_host(api: &dyn Api) -> Result<Self> {
        if capability::<u32>(api, WHvCapabilityCodeHypervisorPresent)?.unwrap_or(0) == 0 {
            return Err(Error::WhpOff);
        }
        if capability::<u64>(api, WHvCapabilityCodeFeatures)?.unwrap_or(0) & NEEDED != NEEDED {
            return Err(Error::WindowsTooOld);
        }
        let banks = capability(api, WHvCapabilityCodeProcessorFeaturesBanks)?;
        let [_, first, second]: [u64; 3] = banks.ok_or(Error::WindowsTooOld)?;
        let xsave = capability(api, WHvCapabilityCodeProcessorXsaveFeatures)?;
        let width = capability::<u32>(api, CAPABILITY_PHYSICAL_ADDRESS_WIDTH)?;
        let width = width.unwrap_or_else(|| std::arch::x86_64::__cpuid(0x8000_0008).eax);
        Ok(Self {
            vendor: capability(api, WHvCapabilityCodeProcessorVendor)?
                .ok_or(Error::WindowsTooOld)?,
            address_bits: width.to_le_bytes()[0],
            features: [first, second & !HIDDEN, xsave.ok_or(Error::WindowsTooOld)?],
            tsc_hz: capability(api, WHvCapabilityCodeProcessorClockFrequency)?
                .ok_or(Error::WindowsTooOld)?,
        })
    }

    pub fn has(&self, Flag(word, bit): Flag) -> bool {
        self.features[word] >> bit & 1 == 1
    }

    pub fn hide(&mut self, Flag(word, bit): Flag) {
        self.features[word] &= !(1 << bit);
    }

    /// Gives this model to a partition that is not set up yet.
    pub fn apply(&self, partition: &Partition, host: &Self) -> Result<()> {
        let missing = host.platform().lacks(&self.platform());
        if !missing.is_empty() {
            return Err(Error::State(format!("this host lacks {}", missing.join(", "))));
        }
        let [first, second, xsave] = self.features;
        let banks = [TWO_BANKS, first, second];
        partition.set_property(WHvPartitionPropertyCodeProcessorFeaturesBanks, &banks)?;
        partition.set_property(WHvPartitionPropertyCodeProcessorXsaveFeatures, &xsave)?;
        if crate::tsc::rates_match(host.tsc_hz, self.tsc_hz) {
            return Ok(());
        }
        let refusal =
            |_| Error::State(format!("this host cannot run its TSC at {} Hz", self.tsc_hz));
        let rate = WHvPartitionPropertyCodeProcessorClockFrequency;
        partition.set_property(rate, &self.tsc_hz).map_err(refusal)
    }

    pub fn platform(&self) -> Platform {
        let vendor = match self.vendor {
            WHvProcessorVendorAmd => "AuthenticAMD".into(),
            WHvProcessorVendorIntel => "GenuineIntel".into(),
            WHvProcessorVendorHygon => "HygonGenuine".into(),
            other => format!("vendor {other}"),
        };
        let halves: [u32; 6] = zerocopy::transmute!(self.features);
        let names = ["features 0", "features 1", "XSAVE features"];
        let names = names.into_iter().flat_map(|name| ["low", "high"].map(|half| (name, half)));
        let feature =
            |((name, half), bits)| Feature { register: format!("WHP {name} ({half})"), bits };
        let features = names.zip(halves).map(feature).collect();
        Platform { hypervisor: "whp".into(), vendor, address_bits: self.address_bits, features }
    }
}
