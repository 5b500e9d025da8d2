//! Which model-specific registers (MSRs) make up a vCPU's state.
//!
//! KVM lists every MSR that it could emulate on this host, and the list changes with the kernel. A
//! snapshot holds only those that its guest can use, so it needs nothing that the guest never saw.

use std::ops::RangeInclusive;

use super::cpu::Cpu;
use super::features::Register::{self, Cpuid};
use super::features::{EAX, EBX, ECX, EDX, PARAVIRTUAL, Vendor};
use crate::{Error, Result};

pub const ARCH_CAPABILITIES: u32 = 0x10a;

/// What a guest must have been shown to use an MSR.
enum Needs {
    Nothing,
    Vendor(Vendor),
    /// Any one of these bits.
    Feature(&'static [(Register, u32)]),
    /// This bit, on an Intel CPU.
    IntelFeature(Register, u32),
}

/// KVM emulates these, and does not list them.
const MTRRS: [RangeInclusive<u32>; 5] =
    [0x200..=0x20f, 0x250..=0x250, 0x258..=0x259, 0x268..=0x26f, 0x2ff..=0x2ff];

const SPECULATION_CONTROLS: [(Register, u32); 5] = [
    (Cpuid(7, 0, EDX), 26),
    (Cpuid(7, 0, EDX), 31),
    (Cpuid(0x8000_0008, 0, EBX), 14),
    (Cpuid(0x8000_0008, 0, EBX), 15),
    (Cpuid(0x8000_0008, 0, EBX), 24),
];

/// In the order in which they are restored, after the MTRRs.
#[rustfmt::skip]
const SAVED: &[(RangeInclusive<u32>, Needs)] = &[
    // SYSENTER, SYSCALL and SWAPGS.
    (0x174..=0x176, Needs::Nothing),
    (0xc000_0081..=0xc000_0084, Needs::Nothing),
    (0xc000_0102..=0xc000_0102, Needs::Nothing),
    // The page attribute table, and the machine-check status.
    (0x277..=0x277, Needs::Nothing),
    (0x17a..=0x17a, Needs::Nothing),
    // MISC_ENABLE and POWER_CTL. Then PLATFORM_INFO, and the CPUID faulting that it offers.
    (0x1a0..=0x1a0, Needs::Nothing),
    (0x1fc..=0x1fc, Needs::Nothing),
    (0xce..=0xce, Needs::Nothing),
    (0x140..=0x140, Needs::Nothing),
    // HWCR, and VM_HSAVE_PA, which a guest can write without SVM.
    (0xc001_0015..=0xc001_0015, Needs::Vendor(Vendor::Amd)),
    (0xc001_0117..=0xc001_0117, Needs::Vendor(Vendor::Amd)),
    // FEATURE_CONTROL, which Linux locks.
    (0x3a..=0x3a, Needs::Vendor(Vendor::Intel)),
    (ARCH_CAPABILITIES..=ARCH_CAPABILITIES, Needs::IntelFeature(Cpuid(7, 0, EDX), 29)),
    // SPEC_CTRL and VIRT_SPEC_CTRL.
    (0x48..=0x48, Needs::Feature(&SPECULATION_CONTROLS)),
    (0xc001_011f..=0xc001_011f, Needs::Feature(&[(Cpuid(0x8000_0008, 0, EBX), 25)])),
    // TSC_AUX, for RDTSCP and RDPID, and TSC_ADJUST.
    (0xc000_0103..=0xc000_0103, Needs::Feature(&[(Cpuid(0x8000_0001, 0, EDX), 27), (Cpuid(7, 0, ECX), 22)])),
    (0x3b..=0x3b, Needs::Feature(&[(Cpuid(7, 0, EBX), 1)])),
    // Where kvmclock is. The MSR for asynchronous page faults must stay off this list: a write to it
    // cancels a host fault that is under way, and KVM then never wakes the vCPU that waits for it.
    (0x4b56_4d01..=0x4b56_4d01, Needs::Feature(&[(PARAVIRTUAL, 3)])),
    // Only guests of the first release have TSX_CTRL, MPX, WAITPKG and AMX.
    (0x122..=0x122, Needs::Feature(&[(Cpuid(7, 0, EBX), 11)])),
    (0xd90..=0xd90, Needs::Feature(&[(Cpuid(7, 0, EBX), 14)])),
    (0xe1..=0xe1, Needs::Feature(&[(Cpuid(7, 0, ECX), 5)])),
    (0x1c4..=0x1c5, Needs::Feature(&[(Cpuid(0xd, 1, EAX), 4)])),
    // The TSC deadline arms the timer, so it goes last.
    (0x6e0..=0x6e0, Needs::Nothing),
];

/// The MSRs that a guest with this CPU can use, in the order in which they are restored.
pub fn usable_by(cpu: &Cpu) -> Vec<u32> {
    let vendor = cpu.leaves.vendor();
    let is_met = |needs: &Needs| match *needs {
        Needs::Nothing => true,
        Needs::Vendor(needed) => vendor == needed,
        Needs::Feature(bits) => bits.iter().any(|&(register, bit)| cpu.has(register, bit)),
        Needs::IntelFeature(register, bit) => vendor == Vendor::Intel && cpu.has(register, bit),
    };
    let usable = SAVED.iter().filter(|(_, needs)| is_met(needs)).map(|(range, _)| range.clone());
    MTRRS.into_iter().chain(usable).flatten().collect()
}

/// Those of a snapshot's MSRs that are restored. The first release saved all that KVM listed.
pub fn restored(saved: &[u32], cpu: &Cpu) -> Vec<u32> {
    usable_by(cpu).into_iter().filter(|index| saved.contains(index)).collect()
}

/// Refuses MSRs that no release has saved.
pub fn check(saved: &[u32]) -> Result<()> {
    const TSC: u32 = 0x10;
    const WALL_CLOCKS: [u32; 2] = [0x11, 0x4b56_4d00];
    const HYPER_V: RangeInclusive<u32> = 0x4000_0000..=0x4000_1fff;
    let is_foreign =
        |index: &&u32| **index == TSC || WALL_CLOCKS.contains(index) || HYPER_V.contains(index);
    match saved.iter().find(is_foreign) {
        Some(index) => Err(Error::NotOffered(format!("MSR {index:#x}"))),
        None => Ok(()),
    }
}
