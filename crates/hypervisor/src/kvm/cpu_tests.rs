//! The CPU model, on small tables of made-up hosts.

use super::cpu::Cpu;
use super::cpuid::{Leaf, Leaves};
use super::features::Register::{self, ArchCapabilities, Cpuid};
use super::features::{EAX, EBX, ECX, EDX, RRSBA};
use super::{HostCpu, saved_msrs};
use crate::CpuModel::{self, Baseline, Host};

const INTEL: &[u8; 12] = b"GenuineIntel";
const AMD: &[u8; 12] = b"AuthenticAMD";
const KHZ: u32 = 2_000_000;

const AVX2: (Register, u32) = (Cpuid(7, 0, EBX), 5);
const MPX: (Register, u32) = (Cpuid(7, 0, EBX), 14);
const GFNI: (Register, u32) = (Cpuid(7, 0, ECX), 8);
const DEBUG_STORE: (Register, u32) = (Cpuid(1, 0, EDX), 21);
const INTEL_SPEC_CTRL: (Register, u32) = (Cpuid(7, 0, EDX), 26);
const BHI_CTRL: (Register, u32) = (Cpuid(7, 2, EDX), 4);
const SRSO_NO: (Register, u32) = (Cpuid(0x8000_0021, 0, EAX), 29);
const PBRSB_NO: (Register, u32) = (ArchCapabilities, 24);

/// A host whose KVM supports every feature bit, except those `without`.
fn host(vendor: &[u8; 12], without: &[(Register, u32)]) -> HostCpu {
    let word = |at: usize| u32::from_le_bytes(vendor[at..at + 4].try_into().unwrap());
    let all = [u32::MAX; 4];
    let mut leaves = [
        (0, 0, [0x24, word(0), word(8), word(4)]),
        (1, 0, [0xa06d1, 0, u32::MAX, u32::MAX]),
        (7, 0, all),
        (7, 1, all),
        (7, 2, all),
        (0xd, 0, all),
        (0xd, 1, all),
        (0xd, 2, [0x100, 0x240, 0, 0]),
        (0xd, 9, [8, 0xa80, 0, 0]),
        (0xd, 18, [0x2000, 0xb00, 0, 0]),
        (0x1d, 0, all),
        (0x4000_0001, 0, all),
        (0x8000_0001, 0, all),
        (0x8000_0008, 0, [0x3934, u32::MAX, 0, 0]),
        (0x8000_0021, 0, all),
    ]
    .map(|(function, index, registers)| Leaf { function, index, flags: 1, registers });
    let mut arch_capabilities = !0b100 & !RRSBA;
    for &(register, bit) in without {
        match register {
            ArchCapabilities => arch_capabilities &= !(1 << bit),
            Cpuid(function, index, position) => {
                let is_it = |leaf: &&mut Leaf| (leaf.function, leaf.index) == (function, index);
                leaves.iter_mut().find(is_it).unwrap().registers[position] &= !(1 << bit);
            }
        }
    }
    let offered = Cpu { leaves: Leaves::offered(leaves), arch_capabilities };
    HostCpu { msrs: saved_msrs::usable_by(&offered), offered, tsc_khz: KHZ, scales_tsc: false }
}

/// What `to` lacks for a guest that booted on `from`.
fn moving(from: &HostCpu, model: CpuModel, to: &HostCpu) -> String {
    let guest = from.offered.narrowed_to(model);
    to.lacks_for(&guest, &saved_msrs::usable_by(&guest), from.tsc_khz).join(", ")
}

#[test]
fn a_model_passes_the_check_of_snapshots_and_narrowing_it_again_changes_nothing() {
    for (vendor, model) in [(INTEL, Host), (INTEL, Baseline), (AMD, Host), (AMD, Baseline)] {
        let guest = host(vendor, &[]).offered.narrowed_to(model);
        guest.leaves.check().unwrap();
        let again = guest.narrowed_to(model);
        assert_eq!(
            (again.leaves.0, again.arch_capabilities),
            (guest.leaves.0, guest.arch_capabilities)
        );
    }
}

#[test]
fn no_part_of_amx_or_five_level_paging_is_shown() {
    let leaves = host(INTEL, &[]).offered.narrowed_to(Host).leaves;
    assert_eq!(leaves.get(0xd, 0), [0x2e7, 576, 0xa88, 0]);
    assert_eq!([leaves.get(0xd, 18), leaves.get(0x1d, 0)], [[0; 4]; 2]);
    assert_eq!(leaves.get(7, 0)[EDX] & (1 << 22 | 1 << 24 | 1 << 25), 0);
    assert_eq!(leaves.get(0xd, 1)[EAX], 0xf);
    assert_eq!((leaves.get(7, 0)[ECX] & 1 << 16, leaves.get(0x8000_0008, 0)[EAX]), (0, 0x3034));
}

#[test]
fn a_host_needs_only_what_the_guest_was_shown() {
    for (vendor, model, without, expected) in [
        (INTEL, Host, MPX, ""),
        (INTEL, Host, DEBUG_STORE, ""),
        (AMD, Host, INTEL_SPEC_CTRL, ""),
        (INTEL, Host, INTEL_SPEC_CTRL, "spec_ctrl (CPUID.0x7.0:EDX bit 26)"),
        (AMD, Baseline, AVX2, "avx2 (CPUID.0x7.0:EBX bit 5)"),
        (AMD, Host, GFNI, "gfni (CPUID.0x7.0:ECX bit 8)"),
        (AMD, Baseline, GFNI, ""),
        (INTEL, Host, BHI_CTRL, "bhi_ctrl (CPUID.0x7.2:EDX bit 4)"),
        (AMD, Host, SRSO_NO, "srso_no (CPUID.0x80000021.0:EAX bit 29)"),
        (INTEL, Host, PBRSB_NO, "pbrsb_no (IA32_ARCH_CAPABILITIES bit 24)"),
        (INTEL, Baseline, PBRSB_NO, ""),
    ] {
        let (newer, older) = (host(vendor, &[]), host(vendor, &[without]));
        assert_eq!(moving(&newer, model, &older), expected);
        assert_eq!(moving(&older, model, &newer), "");
    }
}

#[test]
fn a_guest_of_the_first_release_does_without_what_it_saw_and_cannot_have_used() {
    for (vendor, without, expected) in [
        (INTEL, DEBUG_STORE, ""),
        (AMD, INTEL_SPEC_CTRL, ""),
        (INTEL, MPX, "CPUID.0x7.0:EBX bit 14"),
    ] {
        let guest = host(vendor, &[]).offered;
        assert_eq!(host(vendor, &[without]).lacks_for(&guest, &[], KHZ).join(", "), expected);
    }
}

#[test]
fn a_guest_must_have_been_told_of_its_new_hosts_weaknesses() {
    let sound = host(INTEL, &[]);
    let mut weak = sound.clone();
    weak.offered.arch_capabilities |= RRSBA;
    assert_eq!(moving(&sound, Host, &weak), "a CPU without IA32_ARCH_CAPABILITIES bit 19");
    assert_eq!(moving(&sound, Baseline, &weak), "");
    assert_eq!(moving(&weak, Host, &sound), "");
}

#[test]
fn a_cpu_that_is_older_than_the_baseline_keeps_its_own_signature() {
    let signature =
        |without| host(AMD, without).offered.narrowed_to(Baseline).leaves.get(1, 0)[EAX];
    assert_eq!([signature(&[GFNI]), signature(&[AVX2])], [0xa00f11, 0xa06d1]);
}

#[test]
fn a_host_that_cannot_scale_its_tsc_must_be_within_250_ppm() {
    let from = host(AMD, &[]);
    for (tsc_khz, scales_tsc, passes) in [
        (KHZ + 490, false, true),
        (KHZ - 490, false, true),
        (KHZ + 510, false, false),
        (KHZ - 510, false, false),
        (KHZ / 2, true, true),
    ] {
        let missing = moving(&from, Host, &HostCpu { tsc_khz, scales_tsc, ..from.clone() });
        assert_eq!(missing.is_empty(), passes, "{tsc_khz}: {missing}");
    }
}

#[test]
fn a_host_that_cannot_restore_an_msr_or_lays_out_xsave_otherwise_is_refused() {
    const SPEC_CTRL: u32 = 0x48;
    let from = host(INTEL, &[]);
    let mut to = from.clone();
    to.msrs.retain(|index| *index != SPEC_CTRL);
    assert_eq!(moving(&from, Host, &to), "MSR 0x48");

    let mut to = from.clone();
    let is_pkru = |leaf: &&mut Leaf| (leaf.function, leaf.index) == (0xd, 9);
    to.offered.leaves.0.iter_mut().find(is_pkru).unwrap().registers[EBX] = 0x980;
    assert_eq!(moving(&from, Host, &to), "XSAVE component 9 at offset 2688");
}

#[test]
fn a_snapshot_holds_only_msrs_that_a_release_has_saved() {
    const LSTAR: u32 = 0xc000_0082;
    const TSC: u32 = 0x10;
    const HYPER_V_HYPERCALL: u32 = 0x4000_0001;
    const WALL_CLOCK: u32 = 0x4b56_4d00;
    const AMD_COUNTER: u32 = 0xc001_0200;
    const EFER: u32 = 0xc000_0080;
    for index in [TSC, HYPER_V_HYPERCALL, WALL_CLOCK] {
        assert!(saved_msrs::check(&[LSTAR, index]).is_err(), "{index:#x}");
    }
    let guest = host(AMD, &[]).offered;
    assert_eq!(saved_msrs::restored(&[AMD_COUNTER, LSTAR, EFER], &guest), [LSTAR]);
}
