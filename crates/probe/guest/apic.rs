//! The local APIC and the IOAPIC.

use crate::ring0::{load, place_trampoline, store};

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

const ENABLED: u32 = 1 << 8;
const MASKED: u32 = 1 << 16;
const DEADLINE_MODE: u32 = 2 << 17;
const INIT: u32 = 0x4500;
const STARTUP: u32 = 0x4600;

pub fn enable() {
    store(SPURIOUS, ENABLED | SPURIOUS_VECTOR);
    // A board with a PIC would deliver COM1's interrupt a second time through this pin.
    store(LINT0, MASKED);
    store(TIMER, DEADLINE_MODE | TIMER_VECTOR);
}

pub fn has_deadline_timer() -> bool {
    load(TIMER) & u64::from(DEADLINE_MODE) != 0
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
