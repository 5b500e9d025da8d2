//! A CPU as its CPUID leaves describe it.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX as INDEXED, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use serde::{Deserialize, Serialize};

use super::features::{EAX, EBX, ECX, EDX, PARAVIRTUAL, Register, Vendor};
use crate::{CpuModel, Error, Feature, Platform, Result};

// Leaf 1, ECX.
const VMX: u32 = 1 << 5;
const X2APIC: u32 = 1 << 21;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
// Leaf 1, EDX.
const MULTIPLE_CORES: u32 = 1 << 28;
// Leaf 7, ECX and EDX.
const SHADOW_STACKS: u32 = 1 << 7;
const BRANCH_TRACKING: u32 = 1 << 20;
// Leaf 0x8000_0001, ECX.
const SVM: u32 = 1 << 2;
const AMD_TOPOLOGY_LEAVES: u32 = 1 << 22;
const AMD_CORE_COUNTERS: u32 = 1 << 23;

/// Part of the stored [`Model`](super::state::Model), so its fields may not change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub function: u32,
    pub index: u32,
    pub flags: u32,
    pub registers: [u32; 4],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leaves(pub Vec<Leaf>);

impl Leaf {
    /// The most that a guest may be shown of a leaf, if anything. A model only narrows this.
    ///
    /// [`Leaves::check`] holds snapshots to it, so hiding more here would strand those that exist.
    fn offered(mut self) -> Option<Self> {
        let registers = &mut self.registers;
        match self.function {
            1 => {
                registers[ECX] |= HYPERVISOR | TSC_DEADLINE | X2APIC;
                registers[ECX] &= !VMX;
            }
            // No call here saves the state of these.
            7 if self.index == 0 => {
                registers[ECX] &= !SHADOW_STACKS;
                registers[EDX] &= !BRANCH_TRACKING;
            }
            // Performance counters, SVM and memory encryption.
            0xa | 0x8000_000a | 0x8000_001f | 0x8000_0022 => *registers = [0; 4],
            // The topology is made for each vCPU.
            0xb | 0x1f => return None,
            0x4000_0001 => {
                registers[EAX] &= low_half(PARAVIRTUAL.shown(Vendor::Intel, CpuModel::Host));
                registers[EDX] = 0;
            }
            // KVM looks here for a second set of paravirtual leaves, its own or Xen's.
            0x4000_0100..0x5000_0000 => return None,
            0x8000_0001 => registers[ECX] &= !(SVM | AMD_TOPOLOGY_LEAVES | AMD_CORE_COUNTERS),
            _ => {}
        }
        Some(self)
    }

    /// Whether KVM could take this leaf for another subleaf than the one that it names, which is the
    /// one that it is checked as. KVM uses the first entry that matches, and an entry without the
    /// `INDEXED` flag matches every subleaf.
    fn is_ambiguous(&self, earlier: &[Self]) -> bool {
        let follows = |index| {
            earlier.iter().any(|leaf| leaf.function == self.function && leaf.index == index)
        };
        let needs_flag = self.index != 0 || matches!(self.function, 7 | 0xd);
        let lacks_flag = needs_flag && self.flags & INDEXED == 0;
        let precedes_first_subleaf = self.index != 0 && !follows(0);
        follows(self.index) || lacks_flag || precedes_first_subleaf
    }
}

impl Leaves {
    /// The most that a guest may be shown on a host that supports these leaves.
    pub fn offered(supported: impl IntoIterator<Item = Leaf>) -> Self {
        Self(supported.into_iter().filter_map(Leaf::offered).collect())
    }

    /// Refuses leaves that Ramet would not offer on any host.
    ///
    /// Whether this host has the features is a question for [`HostCpu`](super::HostCpu), which the
    /// caller keeps: asking KVM again would add up to half a millisecond to each restore.
    pub fn check(&self) -> Result<()> {
        if self.0.len() > KVM_MAX_CPUID_ENTRIES {
            return Err(too_many_leaves());
        }
        for (position, leaf) in self.0.iter().enumerate() {
            let name = format_args!("CPUID.{:#x}.{}", leaf.function, leaf.index);
            if leaf.is_ambiguous(&self.0[..position]) {
                return Err(Error::NotOffered(format!("an ambiguous entry for {name}")));
            }
            let Some(offered) = leaf.offered() else {
                return Err(Error::NotOffered(name.to_string()));
            };
            for register in [EAX, EBX, ECX, EDX] {
                let changed = leaf.registers[register] ^ offered.registers[register];
                if changed != 0 {
                    let register = Register::Cpuid(leaf.function, leaf.index, register);
                    let bit = changed.trailing_zeros();
                    return Err(Error::NotOffered(format!("a changed {register} bit {bit}")));
                }
            }
        }
        Ok(())
    }

    /// Adds the topology: one package of `count` cores, with one thread each.
    pub fn for_vcpu(&self, index: u8, count: u8) -> Result<CpuId> {
        let id = u32::from(index);
        let count = u32::from(count);
        let core_bits = count.next_power_of_two().ilog2();
        let thread_level = [0, 1, 1 << 8, id];
        let core_level = [core_bits, count, 2 << 8 | 1, id];
        let last_level = [0, 0, 2, id];
        let topology = (0..)
            .zip([thread_level, core_level, last_level])
            .map(|(index, registers)| Leaf { function: 0xb, index, flags: INDEXED, registers });
        let entries = self.0.iter().copied().chain(topology).map(|leaf| {
            let Leaf { function, index, flags, registers } = leaf;
            let [mut eax, mut ebx, mut ecx, mut edx] = registers;
            match function {
                1 => {
                    let ids_in_package = 1 << core_bits;
                    ebx = ebx & 0xffff | id << 24 | ids_in_package << 16;
                    edx |= MULTIPLE_CORES;
                }
                // Only the last level of cache is shared.
                4 if eax != 0 => {
                    let cache_level = eax >> 5 & 7;
                    let sharers = if cache_level == 3 { count - 1 } else { 0 };
                    eax = eax & 0x3fff | sharers << 14 | (count - 1) << 26;
                }
                0x8000_0008 => ecx = core_bits << 12 | (count - 1),
                _ => {}
            }
            kvm_cpuid_entry2 { function, index, flags, eax, ebx, ecx, edx, ..Default::default() }
        });
        CpuId::from_entries(&entries.collect::<Vec<_>>()).map_err(|_| too_many_leaves())
    }

    pub fn platform(&self) -> Platform {
        let features = Register::all().filter_map(|register| match register {
            Register::Cpuid(leaf, subleaf, index) => Some(Feature {
                register: register.to_string(),
                bits: self.get(leaf, subleaf)[index],
            }),
            Register::ArchCapabilities => None,
        });
        Platform { features: features.collect(), ..self.platform_without_features() }
    }

    pub fn platform_without_features(&self) -> Platform {
        Platform {
            hypervisor: "kvm".into(),
            vendor: String::from_utf8_lossy(self.vendor_name().as_flattened()).into_owned(),
            address_bits: self.get(0x8000_0008, 0)[EAX].to_le_bytes()[0],
            features: Vec::new(),
        }
    }

    /// Hygon's CPUs are AMD's design, and all others follow Intel's.
    pub fn vendor(&self) -> Vendor {
        match self.vendor_name().as_flattened() {
            b"AuthenticAMD" | b"HygonGenuine" => Vendor::Amd,
            _ => Vendor::Intel,
        }
    }

    /// A leaf that is missing reads as zeros.
    pub fn get(&self, function: u32, index: u32) -> [u32; 4] {
        let leaf = self.0.iter().find(|leaf| leaf.function == function && leaf.index == index);
        leaf.map_or([0; 4], |leaf| leaf.registers)
    }

    fn vendor_name(&self) -> [[u8; 4]; 3] {
        [EBX, EDX, ECX].map(|register| self.get(0, 0)[register].to_le_bytes())
    }
}

pub fn low_half(bits: u64) -> u32 {
    u32::try_from(bits & u64::from(u32::MAX)).expect("the high half is cleared")
}

fn too_many_leaves() -> Error {
    Error::State("it has too many CPUID leaves".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASIC: [u32; 4] = [0, 0, HYPERVISOR | TSC_DEADLINE | X2APIC, 0];

    fn leaf(function: u32, registers: [u32; 4]) -> Leaf {
        Leaf { function, index: 0, flags: 0, registers }
    }

    fn subleaf(function: u32, index: u32, registers: [u32; 4]) -> Leaf {
        Leaf { function, index, flags: INDEXED, registers }
    }

    #[test]
    fn what_ramet_offers_passes_even_on_a_host_with_every_feature() {
        let plain = [0, 1, 0xa, 0xb, 0x4000_0000, 0x4000_0001, 0x8000_0001, 0x8000_000a];
        let plain = plain.map(|function| leaf(function, [u32::MAX; 4]));
        let indexed = [(7, 0), (7, 1), (0xd, 0), (0xd, 9)];
        let indexed = indexed.map(|(function, index)| subleaf(function, index, [u32::MAX; 4]));
        let offered = plain.into_iter().chain(indexed).filter_map(Leaf::offered);
        Leaves(offered.collect()).check().unwrap();
    }

    #[test]
    fn leaves_that_ramet_would_not_offer_are_refused_by_name() {
        let hyper_v = u32::from_le_bytes(*b"Hv#1");
        let shadow_stacks = [0, 0, SHADOW_STACKS, 0];
        let cases = [
            (vec![leaf(1, [0, 0, BASIC[ECX] | VMX, 0])], "CPUID.0x1.0:ECX bit 5"),
            (vec![leaf(1, [0, 0, HYPERVISOR | X2APIC, 0])], "CPUID.0x1.0:ECX bit 24"),
            (vec![leaf(0x8000_0001, [0, 0, SVM, 0])], "CPUID.0x80000001.0:ECX bit 2"),
            (vec![leaf(0x8000_000a, [0, 0, 0, 1])], "CPUID.0x8000000a.0:EDX bit 0"),
            (vec![leaf(0x8000_001f, [2, 0, 0, 0])], "CPUID.0x8000001f.0:EAX bit 1"),
            (vec![leaf(0xa, [2, 0, 0, 0])], "CPUID.0xa.0:EAX bit 1"),
            (vec![subleaf(7, 0, shadow_stacks)], "CPUID.0x7.0:ECX bit 7"),
            (vec![leaf(0x4000_0001, [1 << 4, 0, 0, 0])], "CPUID.0x40000001.0:EAX bit 4"),
            (vec![leaf(0x4000_0001, [hyper_v, 0, 0, 0])], "CPUID.0x40000001.0:EAX"),
            (vec![leaf(0x4000_0101, [1 << 4, 0, 0, 0])], "CPUID.0x40000101.0"),
            (vec![subleaf(0xb, 0, [0; 4])], "CPUID.0xb.0"),
            (vec![leaf(1, BASIC), leaf(1, BASIC)], "ambiguous entry for CPUID.0x1.0"),
            (vec![subleaf(1, 3, BASIC), leaf(1, BASIC)], "ambiguous entry for CPUID.0x1.3"),
            (vec![leaf(7, [0; 4])], "ambiguous entry for CPUID.0x7.0"),
            (
                vec![subleaf(7, 0, [0; 4]), Leaf { flags: 0, ..subleaf(7, 1, shadow_stacks) }],
                "ambiguous entry for CPUID.0x7.1",
            ),
            (vec![leaf(2, [0; 4]); KVM_MAX_CPUID_ENTRIES + 1], "too many CPUID leaves"),
        ];
        for (leaves, expected) in cases {
            let refusal = Leaves(leaves).check().unwrap_err().to_string();
            assert!(refusal.contains(expected), "{expected}: {refusal}");
        }
    }
}
