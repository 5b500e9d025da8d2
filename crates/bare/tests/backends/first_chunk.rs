//! With no eager prefix, the processor's own accesses are what find memory unregistered.

use std::ops::Range;
use std::time::Duration;

use object::{Object, ObjectSymbol};
use ramet_hypervisor::whp::lazy::{CHUNK, Options, Registration};
use ramet_probe::PAGE_SIZE;

use crate::guest::{FILLED, SEED, Warm, restore};
use crate::options;
use crate::spy::with_whp;

/// Where `probe` keeps each CPU's stacks, as its linker script says.
#[cfg(windows)]
const STACKS: Range<u64> = 0x18_0000..CHUNK;

fn address_of_symbol(name: &str) -> u64 {
    let probe = object::read::elf::ElfFile64::<object::Endianness>::parse(ramet_probe::IMAGE);
    probe.unwrap().symbol_by_name(name).unwrap().address()
}

/// Wakes a halted `probe` whose first chunk is all registered except for `missing`.
fn wake_without(missing: Range<u64>) {
    with_whp(|whp| {
        let hypervisor = whp.hypervisor();
        let warm = Warm::new(&hypervisor);
        let mut probe = restore(&hypervisor, &warm.snapshot, 0);
        probe.ping().unwrap();
        // It halts within microseconds. If it has not, the test still holds, and covers less.
        std::thread::sleep(Duration::from_millis(50));
        let halted = warm.save(&mut probe);
        drop(probe);

        let hypervisor_accessed = vec![0..missing.start, missing.end..CHUNK];
        let lazy = Options { eager_prefix: 0, hypervisor_accessed, ..options(Registration::Lazy) };
        let mut probe = restore(&hypervisor.with_options(lazy), &halted, 0);
        probe.ping().unwrap();
        let report = probe.stream().machine.vm().registration();
        let size = missing.end - missing.start;
        assert_eq!(report.before_resume.bytes, CHUNK - size);
        assert_eq!((report.deferred.count, report.deferred.bytes), (1, size));
        assert_eq!(probe.check(FILLED, SEED).unwrap(), 0);
    });
}

#[test]
fn a_clone_starts_with_nothing_registered() {
    wake_without(0..CHUNK);
}

#[test]
fn a_page_walk_registers_its_table() {
    let table = address_of_symbol("top_table");
    wake_without(table..table + PAGE_SIZE);
}

/// The interrupt's handler returns into the code of ring 3, which follows that of ring 0.
#[test]
fn a_fetch_registers_its_code() {
    let after_ring_0 = address_of_symbol("idt_pointer").next_multiple_of(PAGE_SIZE);
    wake_without(after_ring_0..address_of_symbol("top_table"));
}

/// The model cannot do this: KVM has no way to deliver the interrupt again.
#[cfg(windows)]
#[test]
fn an_interrupts_delivery_registers_its_stack() {
    wake_without(STACKS);
}
