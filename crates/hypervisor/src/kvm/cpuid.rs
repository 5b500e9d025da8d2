//! The CPU that a guest is shown: the host's, less what a snapshot cannot carry.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use serde::{Deserialize, Serialize};

use super::refused;
use crate::{Error, Feature, Platform, Result};

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// The registers whose bits offer features, as (leaf, subleaf, register).
const FEATURES: [(u32, u32, usize); 13] = [
    (1, 0, ECX),
    (1, 0, EDX),
    (7, 0, EBX),
    (7, 0, ECX),
    (7, 0, EDX),
    (7, 1, EAX),
    (7, 1, EDX),
    (0xd, 0, EAX),
    (0xd, 1, EAX),
    (0x4000_0001, 0, EAX),
    (0x8000_0001, 0, ECX),
    (0x8000_0001, 0, EDX),
    (0x8000_0008, 0, EBX),
];

/// kvmclock and its stable bit, no I/O delay, unhalt, IPIs by hypercall, and yield. Left out are
/// asynchronous page faults, which strand tasks across a snapshot, and what has KVM write to guest
/// memory on every entry or interrupt.
const PARAVIRTUAL: u32 = 1 << 1 | 1 << 3 | 1 << 7 | 1 << 11 | 1 << 13 | 1 << 24;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Leaf {
    function: u32,
    index: u32,
    flags: u32,
    registers: [u32; 4],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leaves(Vec<Leaf>);

impl Leaves {
    pub fn supported(kvm: &kvm_ioctls::Kvm) -> Result<Self> {
        let entries = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
        let entries = entries.map_err(refused("list the CPU's features"))?;
        let leaves = entries.as_slice().iter().map(|entry| {
            let mut r = [entry.eax, entry.ebx, entry.ecx, entry.edx];
            match entry.function {
                // Hypervisor, TSC deadline and x2APIC in; VMX out.
                1 => r[ECX] = (r[ECX] | 1 << 31 | 1 << 24 | 1 << 21) & !(1 << 5),
                // Shadow stacks and branch tracking, whose state no call here saves.
                7 if entry.index == 0 => {
                    (r[ECX], r[EDX]) = (r[ECX] & !(1 << 7), r[EDX] & !(1 << 20))
                }
                // Performance counters, SVM and memory encryption.
                0xa | 0x8000_000a | 0x8000_001f | 0x8000_0022 => r = [0; 4],
                0x4000_0001 => (r[EAX], r[EDX]) = (r[EAX] & PARAVIRTUAL, 0),
                // SVM, AMD's own topology leaves, and its core counters.
                0x8000_0001 => r[ECX] &= !(1 << 2 | 1 << 22 | 1 << 23),
                _ => {}
            }
            Leaf { function: entry.function, index: entry.index, flags: entry.flags, registers: r }
        });
        Ok(Self(leaves.filter(|leaf| !matches!(leaf.function, 0xb | 0x1f)).collect()))
    }

    /// Adds the topology: one package of `count` cores, with one thread each.
    pub fn for_vcpu(&self, index: u8, count: u8) -> Result<CpuId> {
        let (id, count) = (u32::from(index), u32::from(count));
        let core_bits = count.next_power_of_two().ilog2();
        let levels = [[0, 1, 1 << 8, id], [core_bits, count, 2 << 8 | 1, id], [0, 0, 2, id]];
        let topology = (0..).zip(levels).map(|(index, registers)| Leaf {
            function: 0xb,
            index,
            flags: kvm_bindings::KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            registers,
        });
        let entries = self.0.iter().cloned().chain(topology).map(|leaf| {
            let Leaf { function, index, flags, registers: [mut eax, mut ebx, mut ecx, mut edx] } =
                leaf;
            match function {
                1 => (ebx, edx) = (ebx & 0xffff | id << 24 | 1 << core_bits << 16, edx | 1 << 28),
                // Only the last level of cache is shared.
                4 if eax != 0 => {
                    let sharers = if eax >> 5 & 7 == 3 { count - 1 } else { 0 };
                    eax = eax & 0x3fff | sharers << 14 | (count - 1) << 26;
                }
                0x8000_0008 => ecx = core_bits << 12 | (count - 1),
                _ => {}
            }
            kvm_cpuid_entry2 { function, index, flags, eax, ebx, ecx, edx, ..Default::default() }
        });
        CpuId::from_entries(&entries.collect::<Vec<_>>())
            .map_err(|_| Error::State("it has too many CPUID leaves".into()))
    }

    pub fn platform(&self) -> Platform {
        let vendor = [EBX, EDX, ECX].map(|register| self.get(0, 0, register).to_le_bytes());
        let features = FEATURES.iter().map(|&(leaf, subleaf, register)| Feature {
            register: format!(
                "CPUID.{leaf:#x}.{subleaf}:{}",
                ["EAX", "EBX", "ECX", "EDX"][register]
            ),
            bits: self.get(leaf, subleaf, register),
        });
        Platform {
            hypervisor: "kvm".into(),
            vendor: String::from_utf8_lossy(vendor.as_flattened()).into_owned(),
            address_bits: self.get(0x8000_0008, 0, EAX).to_le_bytes()[0],
            features: features.collect(),
        }
    }

    fn get(&self, function: u32, index: u32, register: usize) -> u32 {
        let leaf = self.0.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        leaf.map_or(0, |leaf| leaf.registers[register])
    }
}
