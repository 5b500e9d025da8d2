//! What a host's CPU offers, what a guest is shown of it, and whether another host can show the same.
//!
//! All of it is a pure function of KVM's tables.

use serde::{Deserialize, Serialize};

use super::cpuid::{Leaf, Leaves, low_half};
use super::features::{EAX, EBX, ECX, EDX, RRSBA, RSBA, Register, Vendor, XSAVE_COMPONENTS};
use crate::CpuModel;

const MAX_BASIC_LEAF: u32 = 0xd;
const MAX_EXTENDED_LEAF: u32 = 0x8000_0021;
const MAX_FEATURE_SUBLEAF: u32 = 2;
/// With four-level paging.
const VIRTUAL_ADDRESS_BITS: u32 = 48;
/// What Intel's desktop CPUs have. It reaches far past the largest guest.
const BASELINE_ADDRESS_BITS: u32 = 39;
/// The legacy area and the header.
const MIN_XSAVE_BYTES: u32 = 576;
/// Family, model and stepping, from which a guest chooses its mitigations.
const CASCADE_LAKE: u32 = 0x0005_0657;
const MILAN: u32 = 0x00a0_0f11;

/// The read-only registers that describe a CPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cpu {
    pub leaves: Leaves,
    pub arch_capabilities: u64,
}

impl Cpu {
    /// What a guest boots with, on a host that offers `self`.
    pub fn narrowed_to(&self, model: CpuModel) -> Self {
        let vendor = self.leaves.vendor();
        let components = self.bits(XSAVE_COMPONENTS) & XSAVE_COMPONENTS.shown(vendor, model);
        let is_shown = |leaf: &Leaf| match leaf.function {
            0..=2 | 4 | 6 | 0x4000_0000 | 0x4000_0001 => true,
            7 => leaf.index <= MAX_FEATURE_SUBLEAF,
            0xd => leaf.index < 2 || components.checked_shr(leaf.index).unwrap_or(0) & 1 == 1,
            0x8000_0000..=0x8000_0008 | 0x8000_0019 | 0x8000_001a | 0x8000_001d => true,
            function => function == MAX_EXTENDED_LEAF,
        };
        let mut leaves: Vec<_> = self.leaves.0.iter().copied().filter(is_shown).collect();
        let components = leaves.iter().filter(|leaf| leaf.function == 0xd && leaf.index >= 2);
        let ends = components.map(|leaf| leaf.registers[EAX] + leaf.registers[EBX]);
        let xsave_bytes = ends.max().unwrap_or(MIN_XSAVE_BYTES);
        // A CPU that is older than the baseline has flaws of its own, so it keeps its name.
        let signature = (model == CpuModel::Baseline && self.has_all_of(model))
            .then_some(if vendor == Vendor::Intel { CASCADE_LAKE } else { MILAN });

        for Leaf { function, index, registers, .. } in &mut leaves {
            match (*function, *index) {
                (0, _) => registers[EAX] = registers[EAX].min(MAX_BASIC_LEAF),
                (0x8000_0000, _) => registers[EAX] = registers[EAX].min(MAX_EXTENDED_LEAF),
                (1, _) => registers[EAX] = signature.unwrap_or(registers[EAX]),
                (0x8000_0001, _) if vendor == Vendor::Amd => {
                    registers[EAX] = signature.unwrap_or(registers[EAX]);
                }
                (7, 0) => registers[EAX] = registers[EAX].min(MAX_FEATURE_SUBLEAF),
                (7, 1) | (MAX_EXTENDED_LEAF, _) => *registers = [registers[EAX], 0, 0, 0],
                (7, _) => *registers = [0, 0, 0, registers[EDX]],
                // KVM keeps EBX up to date with what the guest has turned on.
                (0xd, 0) => *registers = [registers[EAX], MIN_XSAVE_BYTES, xsave_bytes, 0],
                (0xd, 1) => *registers = [registers[EAX], MIN_XSAVE_BYTES, 0, 0],
                (0x8000_0008, _) => {
                    let most =
                        if model == CpuModel::Baseline { BASELINE_ADDRESS_BITS } else { 0xff };
                    let address_bits = (registers[EAX] & 0xff).min(most);
                    *registers = [VIRTUAL_ADDRESS_BITS << 8 | address_bits, registers[EBX], 0, 0];
                }
                _ => {}
            }
            for position in [EAX, EBX, ECX, EDX] {
                let register = Register::Cpuid(*function, *index, position);
                if Register::all().any(|listed| listed == register) {
                    registers[position] &= low_half(register.shown(vendor, model));
                }
            }
        }

        let immunities = self.arch_capabilities & Register::ArchCapabilities.shown(vendor, model);
        let weaknesses = match (vendor, model) {
            (Vendor::Intel, CpuModel::Baseline) => self.weaknesses() | RRSBA,
            _ => self.weaknesses(),
        };
        Self { leaves: Leaves(leaves), arch_capabilities: immunities | weaknesses }
    }

    /// What `guest` relies on, and would not find on a host that offers `self`. The vendor is the same.
    pub fn lacks(&self, guest: &Self) -> Vec<String> {
        let vendor = self.leaves.vendor();
        let mut missing = self
            .leaves
            .platform_without_features()
            .lacks(&guest.leaves.platform_without_features());
        for register in Register::all() {
            let mut absent = guest.bits(register) & !self.bits(register);
            if absent != 0 {
                absent &= register.relied_on(vendor);
            }
            missing.extend(set_bits(absent).map(|bit| register.describe(bit)));
        }
        if guest.has(Register::Cpuid(7, 0, EDX), 29) {
            let untold = set_bits(self.weaknesses() & !guest.arch_capabilities);
            let register = Register::ArchCapabilities;
            missing.extend(untold.map(|bit| format!("a CPU without {register} bit {bit}")));
        }
        // Saved registers are laid out as their host had them.
        let components = guest.bits(XSAVE_COMPONENTS) & self.bits(XSAVE_COMPONENTS);
        for component in set_bits(components).filter(|component| *component >= 2) {
            let offset = |cpu: &Self| cpu.leaves.get(0xd, component)[EBX];
            if offset(self) != offset(guest) {
                missing.push(format!("XSAVE component {component} at offset {}", offset(guest)));
            }
        }
        missing
    }

    pub fn has(&self, register: Register, bit: u32) -> bool {
        self.bits(register) >> bit & 1 == 1
    }

    fn bits(&self, register: Register) -> u64 {
        match register {
            Register::Cpuid(leaf, subleaf, position) => {
                self.leaves.get(leaf, subleaf)[position].into()
            }
            Register::ArchCapabilities => self.arch_capabilities,
        }
    }

    fn weaknesses(&self) -> u64 {
        match self.leaves.vendor() {
            Vendor::Intel => self.arch_capabilities & (RSBA | RRSBA),
            Vendor::Amd => 0,
        }
    }

    /// Whether it has all the instructions that `model` can show.
    fn has_all_of(&self, model: CpuModel) -> bool {
        [EBX, ECX].map(|position| Register::Cpuid(7, 0, position)).iter().all(|register| {
            register.shown(self.leaves.vendor(), model) & !self.bits(*register) == 0
        })
    }
}

fn set_bits(mask: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS - mask.leading_zeros()).filter(move |bit| mask >> bit & 1 == 1)
}
