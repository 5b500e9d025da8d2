//! Learns the machine's size from the PVH start info and the ACPI tables.

use crate::ring0::MAX_CPUS;
use crate::shared::arena::{address_of, page_at};

pub struct Board {
    pub cpus: usize,
    /// How many arena pages the boot memory map covers without a gap.
    pub pages: u64,
}

impl Board {
    pub fn discover(start_info: u64) -> Self {
        let cpus = madt(read(start_info + 32)).map_or(1, enabled_cpus).min(MAX_CPUS);
        Self { cpus, pages: arena_pages(read(start_info + 40), read(start_info + 48)) }
    }
}

fn read<T: Copy>(address: u64) -> T {
    // SAFETY: the addresses come from the VMM's boot tables, which are mapped and hold integers.
    unsafe { (address as *const T).read_unaligned() }
}

fn arena_pages(map: u64, entries: u32) -> u64 {
    const RAM: u32 = 1;
    let ram = (0..entries.into())
        .map(|index: u64| map + 24 * index)
        .filter(|entry| read::<u32>(entry + 16) == RAM)
        .map(|entry| read::<u64>(entry)..read::<u64>(entry) + read::<u64>(entry + 8));
    let mut pages = 0;
    while let Some(range) = ram.clone().find(|range| range.contains(&address_of(pages))) {
        let Some(last) = page_at(range.end - 1) else { break };
        pages = last + 1;
    }
    pages
}

fn madt(rsdp: u64) -> Option<u64> {
    // Not every VMM names the root pointer in the start info.
    let rsdp = match rsdp {
        0 => (0xe_0000..0x10_0000).step_by(16).find(|&at| read::<[u8; 8]>(at) == *b"RSD PTR ")?,
        given => given,
    };
    let xsdt: u64 = read(rsdp + 24);
    (xsdt + 36..table_end(xsdt))
        .step_by(8)
        .map(read::<u64>)
        .find(|&table| read::<[u8; 4]>(table) == *b"APIC")
}

fn table_end(table: u64) -> u64 {
    table + u64::from(read::<u32>(table + 4))
}

fn enabled_cpus(madt: u64) -> usize {
    const LOCAL_APIC: u8 = 0;
    const LOCAL_X2APIC: u8 = 9;
    let (mut entry, mut cpus) = (madt + 44, 0);
    while entry < table_end(madt) {
        let flags: u8 = match read(entry) {
            LOCAL_APIC => read(entry + 4),
            LOCAL_X2APIC => read(entry + 8),
            _ => 0,
        };
        cpus += usize::from(flags & 1);
        entry += u64::from(read::<u8>(entry + 1));
    }
    cpus
}
