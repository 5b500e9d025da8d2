//! The CPU features that guests are shown. This is an allow-list, so a new CPU or a new KVM shows a
//! guest nothing by itself.
//!
//! A snapshot needs every feature that its guest saw, so these are left out:
//!
//! - what only hosts and profilers use, such as the debug store, SGX and the L1D flush;
//! - what updates of microcode or kernel take away: TSX, MPX and WAITPKG;
//! - state that is not saved: AMX and CET;
//! - five-level paging, which would slow every page walk of a guest that can never need it;
//! - hints that KVM began to pass on after Linux 6.1, such as automatic IBRS and fast short `stos`;
//! - one vendor's speculation controls on the other's CPU, which KVM makes up in some releases.

use std::fmt;

use crate::CpuModel;

pub const EAX: usize = 0;
pub const EBX: usize = 1;
pub const ECX: usize = 2;
pub const EDX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vendor {
    Intel,
    Amd,
}

/// A register whose bits offer features.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Register {
    /// The leaf, the subleaf, and one of [`EAX`] to [`EDX`].
    Cpuid(u32, u32, usize),
    /// The MSR in which an Intel CPU says which attacks it is immune to.
    ArchCapabilities,
}

use Register::{ArchCapabilities, Cpuid};

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Cpuid(leaf, subleaf, register) => {
                write!(f, "CPUID.{leaf:#x}.{subleaf}:{}", ["EAX", "EBX", "ECX", "EDX"][register])
            }
            ArchCapabilities => f.write_str("IA32_ARCH_CAPABILITIES"),
        }
    }
}

/// The lowest model that shows a feature, if any does, on Intel and on AMD.
type Models = (Option<CpuModel>, Option<CpuModel>);

const BASELINE: Option<CpuModel> = Some(CpuModel::Baseline);
const HOST: Option<CpuModel> = Some(CpuModel::Host);

/// In both baselines.
const COMMON: Models = (BASELINE, BASELINE);
/// In one vendor's baseline, and on the other's newer CPUs.
const INTEL_FIRST: Models = (BASELINE, HOST);
const AMD_FIRST: Models = (HOST, BASELINE);
/// In neither baseline.
const NEWER: Models = (HOST, HOST);
/// Never shown on the other vendor's CPUs.
const INTEL_ONLY: Models = (BASELINE, None);
const AMD_ONLY: Models = (None, BASELINE);
const NEWER_INTEL_ONLY: Models = (HOST, None);
const NEWER_AMD_ONLY: Models = (None, HOST);

/// Each bit, with the name that Linux gives it.
type Bits = &'static [(u32, &'static str)];

#[rustfmt::skip]
const FEATURES: &[(Register, Models, Bits)] = &[
    (Cpuid(1, 0, ECX), COMMON, &[
        (0, "pni"), (1, "pclmulqdq"), (9, "ssse3"), (12, "fma"), (13, "cx16"), (17, "pcid"),
        (19, "sse4_1"), (20, "sse4_2"), (21, "x2apic"), (22, "movbe"), (23, "popcnt"),
        (24, "tsc_deadline_timer"), (25, "aes"), (26, "xsave"), (28, "avx"), (29, "f16c"),
        (30, "rdrand"), (31, "hypervisor"),
    ]),
    (Cpuid(1, 0, EDX), COMMON, ORIGINAL),
    (Cpuid(1, 0, EDX), COMMON, &[(11, "sep"), (19, "clflush"), (25, "sse"), (26, "sse2")]),
    (Cpuid(1, 0, EDX), INTEL_ONLY, &[(27, "ss")]),
    (Cpuid(7, 0, EBX), COMMON, &[
        (0, "fsgsbase"), (1, "tsc_adjust"), (3, "bmi1"), (5, "avx2"), (7, "smep"), (8, "bmi2"),
        (10, "invpcid"), (18, "rdseed"), (19, "adx"), (20, "smap"), (23, "clflushopt"),
        (24, "clwb"),
    ]),
    (Cpuid(7, 0, EBX), INTEL_FIRST, &[
        (9, "erms"), (16, "avx512f"), (17, "avx512dq"), (28, "avx512cd"), (30, "avx512bw"),
        (31, "avx512vl"),
    ]),
    (Cpuid(7, 0, EBX), INTEL_ONLY, &[(6, "fdp_excptn_only"), (13, "zero_fcs_fds")]),
    (Cpuid(7, 0, EBX), AMD_FIRST, &[(29, "sha_ni")]),
    (Cpuid(7, 0, EBX), NEWER, &[(21, "avx512ifma")]),
    (Cpuid(7, 0, ECX), COMMON, &[(2, "umip"), (3, "pku")]),
    (Cpuid(7, 0, ECX), INTEL_FIRST, &[(11, "avx512_vnni")]),
    (Cpuid(7, 0, ECX), AMD_FIRST, &[(9, "vaes"), (10, "vpclmulqdq"), (22, "rdpid")]),
    (Cpuid(7, 0, ECX), NEWER, &[
        (1, "avx512vbmi"), (6, "avx512_vbmi2"), (8, "gfni"), (12, "avx512_bitalg"),
        (14, "avx512_vpopcntdq"), (27, "movdiri"), (28, "movdir64b"),
    ]),
    (Cpuid(7, 0, EDX), INTEL_ONLY, &[
        (10, "md_clear"), (26, "spec_ctrl"), (27, "intel_stibp"), (29, "arch_capabilities"),
        (31, "spec_ctrl_ssbd"),
    ]),
    (Cpuid(7, 0, EDX), NEWER, &[
        (4, "fsrm"), (8, "avx512_vp2intersect"), (14, "serialize"), (23, "avx512_fp16"),
    ]),
    (Cpuid(7, 1, EAX), NEWER, &[(4, "avx_vnni"), (5, "avx512_bf16")]),
    (Cpuid(7, 1, EDX), NEWER, &[]),
    (Cpuid(7, 2, EDX), NEWER_INTEL_ONLY, &[
        (0, "intel_psfd"), (1, "ipred_ctrl"), (2, "rrsba_ctrl"), (3, "ddpd_u"), (4, "bhi_ctrl"),
        (5, "mcdt_no"),
    ]),
    (XSAVE_COMPONENTS, COMMON, &[
        (0, "x87 state"), (1, "SSE state"), (2, "AVX state"), (9, "PKRU state"),
    ]),
    (XSAVE_COMPONENTS, INTEL_FIRST, &[
        (5, "opmask state"), (6, "ZMM_Hi256 state"), (7, "Hi16_ZMM state"),
    ]),
    (Cpuid(0xd, 1, EAX), COMMON, &[(0, "xsaveopt"), (1, "xsavec"), (2, "xgetbv1"), (3, "xsaves")]),
    // Left out are asynchronous page faults, which strand tasks across a snapshot, and what has KVM
    // write to guest memory on every entry or interrupt.
    (PARAVIRTUAL, COMMON, &[
        (1, "kvm_nopiodelay"), (3, "kvmclock"), (7, "kvm_pv_unhalt"), (11, "kvm_pv_ipi"),
        (13, "kvm_pv_sched_yield"), (24, "kvmclock_stable"),
    ]),
    (Cpuid(0x8000_0001, 0, ECX), COMMON, &[(0, "lahf_lm"), (5, "abm"), (8, "3dnowprefetch")]),
    (Cpuid(0x8000_0001, 0, ECX), AMD_ONLY, &[
        (1, "cmp_legacy"), (4, "cr8_legacy"), (6, "sse4a"), (7, "misalignsse"),
    ]),
    (Cpuid(0x8000_0001, 0, EDX), COMMON, &[
        (11, "syscall"), (20, "nx"), (26, "pdpe1gb"), (27, "rdtscp"), (29, "lm"),
    ]),
    (Cpuid(0x8000_0001, 0, EDX), AMD_ONLY, ORIGINAL),
    (Cpuid(0x8000_0001, 0, EDX), AMD_ONLY, &[(22, "mmxext"), (25, "fxsr_opt")]),
    (Cpuid(0x8000_0007, 0, EDX), COMMON, &[(8, "nonstop_tsc")]),
    (Cpuid(0x8000_0008, 0, EBX), AMD_ONLY, &[
        (0, "clzero"), (2, "xsaveerptr"), (12, "amd_ibpb"), (14, "amd_ibrs"), (15, "amd_stibp"),
        (17, "amd_stibp_always_on"), (24, "amd_ssbd"), (25, "virt_ssbd"),
    ]),
    (Cpuid(0x8000_0008, 0, EBX), NEWER_AMD_ONLY, &[
        (26, "amd_ssb_no"), (28, "amd_psfd"), (29, "btc_no"),
    ]),
    (Cpuid(0x8000_0021, 0, EAX), AMD_ONLY, &[
        (0, "no_nested_data_bp"), (2, "lfence_rdtsc"), (6, "null_sel_clr_base"),
    ]),
    (Cpuid(0x8000_0021, 0, EAX), NEWER_AMD_ONLY, &[
        (5, "verw_clear"), (29, "srso_no"), (30, "srso_user_kernel_no"),
    ]),
    (ArchCapabilities, INTEL_ONLY, &[
        (0, "rdcl_no"), (1, "ibrs_all"), (5, "mds_no"), (6, "pschange_mc_no"),
        (13, "sbdr_ssdp_no"), (15, "psdp_no"), (26, "gds_no"), (27, "rfds_no"),
    ]),
    (ArchCapabilities, NEWER_INTEL_ONLY, &[
        (4, "ssb_no"), (8, "taa_no"), (14, "fbsdp_no"), (17, "fb_clear"), (20, "bhi_no"),
        (24, "pbrsb_no"), (28, "rfds_clear"), (62, "its_no"),
    ]),
];

/// The bits of leaf 1's EDX that AMD repeats in leaf 0x8000_0001.
#[rustfmt::skip]
const ORIGINAL: Bits = &[
    (0, "fpu"), (1, "vme"), (2, "de"), (3, "pse"), (4, "tsc"), (5, "msr"), (6, "pae"), (7, "mce"),
    (8, "cx8"), (9, "apic"), (12, "mtrr"), (13, "pge"), (14, "mca"), (15, "cmov"), (16, "pat"),
    (17, "pse36"), (23, "mmx"), (24, "fxsr"),
];

pub const XSAVE_COMPONENTS: Register = Cpuid(0xd, 0, EAX);
pub const PARAVIRTUAL: Register = Cpuid(0x4000_0001, 0, EAX);

/// The two bits of [`ArchCapabilities`] that admit a weakness: returns may be predicted as indirect
/// branches. A guest that has been told so is safe anywhere, and one that has not is not.
pub const RSBA: u64 = 1 << 2;
pub const RRSBA: u64 = 1 << 19;

impl Register {
    /// Every register that the allow-list has a say in.
    pub fn all() -> impl Iterator<Item = Self> {
        FEATURES.chunk_by(|one, next| one.0 == next.0).map(|rows| rows[0].0)
    }

    /// The bits that `model` shows, where the host has them.
    pub fn shown(self, vendor: Vendor, model: CpuModel) -> u64 {
        let is_shown = |(on_intel, on_amd): Models| {
            let lowest = if vendor == Vendor::Intel { on_intel } else { on_amd };
            lowest == BASELINE || lowest == Some(model)
        };
        let rows = FEATURES.iter().filter(|row| row.0 == self && is_shown(row.1));
        rows.flat_map(|row| row.2).fold(0, |mask, (bit, _)| mask | 1 << bit)
    }

    /// The bits that a guest may rely on, of those that it was shown.
    ///
    /// The first release showed all that KVM offered. Its guests have no use for the debug store,
    /// the L1D flush, or the other vendor's names for the speculation controls.
    pub fn relied_on(self, vendor: Vendor) -> u64 {
        const DTES64_AND_PDCM: u64 = 1 << 2 | 1 << 15;
        const DEBUG_STORE: u64 = 1 << 21;
        const FLUSH_L1D: u64 = 1 << 28;
        let all_shown_on = |vendor| self.shown(vendor, CpuModel::Host);
        let only_shown_on = |one, other| all_shown_on(one) & !all_shown_on(other);
        match (self, vendor) {
            (Cpuid(1, 0, ECX), _) => !DTES64_AND_PDCM,
            (Cpuid(1, 0, EDX), _) => !DEBUG_STORE,
            (Cpuid(7, 0, EDX), Vendor::Intel) => !FLUSH_L1D,
            (Cpuid(7, 0, EDX), Vendor::Amd) => !(FLUSH_L1D | only_shown_on(Vendor::Intel, vendor)),
            (Cpuid(0x8000_0008, 0, EBX), Vendor::Intel) => !only_shown_on(Vendor::Amd, vendor),
            (ArchCapabilities, _) => all_shown_on(vendor),
            _ => u64::MAX,
        }
    }

    /// Such as `avx2 (CPUID.0x7.0:EBX bit 5)`.
    pub fn describe(self, bit: u32) -> String {
        let mut bits = FEATURES.iter().filter(|row| row.0 == self).flat_map(|row| row.2);
        match bits.find(|(listed, _)| *listed == bit) {
            Some((_, name)) => format!("{name} ({self} bit {bit})"),
            None => format!("{self} bit {bit}"),
        }
    }
}
