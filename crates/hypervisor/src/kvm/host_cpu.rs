//! All that decides which guests a host can boot, and which snapshots it can run.

use std::arch::x86_64::__cpuid;

use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use kvm_ioctls::{Cap, VcpuFd};
use ramet_snapshot::Sections;
use serde::{Deserialize, Serialize};

use super::cpu::Cpu;
use super::cpuid::{Leaf, Leaves};
use super::error::refused;
use super::state::{Model, Saved};
use super::{msr, saved_msrs};
use crate::{CpuModel, Platform, Result};

/// The brand string and AMD's L1 cache, which KVM leaves for the VMM to fill in.
const LEAVES_FROM_THE_CPU: std::ops::RangeInclusive<u32> = 0x8000_0002..=0x8000_0005;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostCpu {
    /// The most that a guest can be shown.
    pub(super) offered: Cpu,
    /// The MSRs that KVM saves and restores for such a guest.
    pub(super) msrs: Vec<u32>,
    pub(super) tsc_khz: u32,
    pub(super) scales_tsc: bool,
}

impl HostCpu {
    /// `vcpu` is a new one that will never run.
    pub(super) fn read(kvm: &kvm_ioctls::Kvm, vcpu: &VcpuFd) -> Result<Self> {
        let offered = offered_cpu(kvm)?;
        let widest = offered.leaves.for_vcpu(0, 1)?;
        vcpu.set_cpuid2(&widest).map_err(refused("set the CPU model"))?;
        Ok(Self {
            msrs: msr::saveable(saved_msrs::usable_by(&offered), vcpu),
            offered,
            tsc_khz: vcpu.get_tsc_khz().map_err(refused("read the TSC's rate"))?,
            scales_tsc: kvm.check_extension(Cap::TscControl),
        })
    }

    /// A host that offers nothing, for tests that run no guest.
    #[doc(hidden)]
    pub fn featureless() -> Self {
        let address_bits =
            Leaf { function: 0x8000_0008, index: 0, flags: 0, registers: [40, 0, 0, 0] };
        let offered = Cpu { leaves: Leaves(vec![address_bits]), arch_capabilities: 0 };
        Self { offered, msrs: Vec::new(), tsc_khz: 0, scales_tsc: false }
    }

    /// What a guest that boots here with `model` is shown.
    pub fn platform(&self, model: CpuModel) -> Platform {
        self.offered.narrowed_to(model).leaves.platform()
    }

    /// What the guest in `state`, which booted on `origin`, relies on and would not find here.
    pub fn lacks(&self, origin: &Platform, state: &Sections) -> Result<Vec<String>> {
        if let Some(kind) = self.offered.leaves.platform_without_features().lacks_kind(origin) {
            return Ok(vec![kind]);
        }
        let Model { leaves, tsc_khz, msrs } = state.get()?;
        let saved: Saved = state.get()?;
        let mut values =
            msrs.iter().zip(saved.vcpus.first().into_iter().flat_map(|vcpu| &vcpu.msrs));
        let arch_capabilities = values.find(|(index, _)| **index == saved_msrs::ARCH_CAPABILITIES);
        let guest =
            Cpu { leaves, arch_capabilities: arch_capabilities.map_or(0, |(_, value)| *value) };
        Ok(self.lacks_for(&guest, &msrs, tsc_khz))
    }

    pub(super) fn lacks_for(&self, guest: &Cpu, msrs: &[u32], tsc_khz: u32) -> Vec<String> {
        let mut missing = self.offered.lacks(guest);
        // An MSR that belongs to a missing feature would only repeat that.
        if missing.is_empty() {
            let absent = saved_msrs::restored(msrs, guest).into_iter();
            let absent = absent.filter(|index| !self.msrs.contains(index));
            missing.extend(absent.map(|index| format!("MSR {index:#x}")));
        }
        // Without scaling, KVM takes a faster rate too, and the guest's time then lags and jumps.
        if !self.scales_tsc && !crate::tsc::rates_match(self.tsc_khz.into(), tsc_khz.into()) {
            let here = self.tsc_khz;
            missing.push(format!("a TSC at {tsc_khz} kHz (this has {here}, and cannot scale it)"));
        }
        missing
    }
}

/// The most that a guest can be shown on this host.
pub fn offered_cpu(kvm: &kvm_ioctls::Kvm) -> Result<Cpu> {
    let entries = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
    let entries = entries.map_err(refused("list the CPU's features"))?;
    let leaves = entries.as_slice().iter().map(|entry| {
        let mut registers = [entry.eax, entry.ebx, entry.ecx, entry.edx];
        if LEAVES_FROM_THE_CPU.contains(&entry.function) {
            let real = __cpuid(entry.function);
            registers = [real.eax, real.ebx, real.ecx, real.edx];
        }
        Leaf { function: entry.function, index: entry.index, flags: entry.flags, registers }
    });
    let arch_capabilities = msr::supported_value(kvm, saved_msrs::ARCH_CAPABILITIES)?;
    Ok(Cpu { leaves: Leaves::offered(leaves), arch_capabilities })
}
