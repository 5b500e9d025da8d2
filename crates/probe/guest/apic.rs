//! The local APIC and the IOAPIC.

use core::arch::x86_64::__cpuid;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::ring0::{self, load, place_trampoline, store};

pub const IO: u32 = 0xfec0_0000;
pub const LOCAL: u32 = 0xfee0_0000;

pub const WAKE_VECTOR: u32 = 32;
pub const SERIAL_VECTOR: u32 = 33;
pub const TIMER_VECTOR: u32 = 34;
pub const SPURIOUS_VECTOR: u32 = 47;

const SPURIOUS: u32 = LOCAL + 0xf0;
const COMMAND: u32 = LOCAL + 0x300;
const DESTINATION: u32 = LOCAL + 0x310;
const TIMER: u32 = LOCAL + 0x320;
const LINT0: u32 = LOCAL + 0x350;
const INITIAL_COUNT: u32 = LOCAL + 0x380;
const DIVIDER: u32 = LOCAL + 0x3e0;

const ENABLED: u32 = 1 << 8;
const MASKED: u32 = 1 << 16;
const DEADLINE_MODE: u32 = 2 << 17;
const DIVIDE_BY_ONE: u32 = 0xb;
const INIT: u32 = 0x4500;
const STARTUP: u32 = 0x4600;

/// The bit of CPUID.1:ECX for the TSC-deadline timer.
const OFFERS_DEADLINE: u32 = 1 << 24;

/// Without it, the timer is in one-shot mode, which every APIC has.
static HAS_DEADLINE_TIMER: AtomicBool = AtomicBool::new(false);

pub fn enable() {
    store(SPURIOUS, ENABLED | SPURIOUS_VECTOR);
    // A board with a PIC would deliver COM1's interrupt a second time through this pin.
    store(LINT0, MASKED);
    let mode = if __cpuid(1).ecx & OFFERS_DEADLINE != 0 { DEADLINE_MODE } else { 0 };
    store(TIMER, mode | TIMER_VECTOR);
    store(DIVIDER, DIVIDE_BY_ONE);
    // Some hypervisors show ring 3 the host's own CPUID. Their APIC then ignores the mode.
    HAS_DEADLINE_TIMER.store(load(TIMER) & u64::from(DEADLINE_MODE) != 0, SeqCst);
}

pub fn has_deadline_timer() -> bool {
    HAS_DEADLINE_TIMER.load(SeqCst)
}

/// Makes the timer expire `cycles` from now, and returns the TSC. A one-shot timer counts the
/// APIC's own cycles, which are longer than the TSC's.
pub fn arm_timer(cycles: u64) -> u64 {
    let now = ring0::read_tsc();
    if has_deadline_timer() {
        ring0::set_deadline(now.saturating_add(cycles));
    } else {
        // A count of zero would stop the timer.
        store(INITIAL_COUNT, u32::try_from(cycles).unwrap_or(u32::MAX).max(1));
    }
    now
}

/// Sends an edge-triggered IOAPIC pin to CPU 0.
pub fn route(pin: u32, vector: u32) {
    for (register, value) in [(0x11 + 2 * pin, 0), (0x10 + 2 * pin, vector)] {
        store(IO, register);
        store(IO + 0x10, value);
    }
}

pub fn start_others(cpus: usize) {
    let page = place_trampoline();
    for cpu in 1..cpus {
        send(cpu, INIT);
        send(cpu, STARTUP | page);
    }
}

pub fn wake(cpu: usize) {
    send(cpu, WAKE_VECTOR);
}

fn send(cpu: usize, command: u32) {
    store(DESTINATION, u32::try_from(cpu << 24).expect("an APIC id"));
    store(COMMAND, command);
}
