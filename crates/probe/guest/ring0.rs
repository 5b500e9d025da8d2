//! Ring 3's view of ring 0: privileged services, and the flags that interrupts set.
//!
//! Some hypervisors emulate ring 0 instruction by instruction, so it is a few lines of assembly and
//! all the Rust runs in ring 3.

use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::shared::arena::ARENA_START;
use crate::{apic, paging, sse};

pub const MAX_CPUS: usize = 32;

// A CPU's area holds its ring 3 stack, its ring 0 stack and its `Local`, in that order. The busy
// ends share one page, because each page that a clone touches costs it a fault.
const AREA_SIZE: u64 = 16 << 10;
const FIRST_LOCAL: u64 = ARENA_START - (MAX_CPUS as u64 - 1) * AREA_SIZE - 128;
const RING0_STACK: u64 = 256;

/// One CPU's state that ring 0 uses.
#[repr(C)]
pub struct Local {
    tss: [u32; 26],
    woken: AtomicBool,
    /// Set by COM1's interrupt.
    pub input: AtomicBool,
    /// Set by the timer's interrupt.
    pub expired: AtomicBool,
}

global_asm!(
    include_str!("ring0.s"),
    start = sym crate::start,
    fault = sym crate::fault,
    MAX_CPUS = const MAX_CPUS,
    AREA_SIZE = const AREA_SIZE,
    FIRST_LOCAL = const FIRST_LOCAL,
    RING0_STACK = const RING0_STACK,
    TSS = const offset_of!(Local, tss),
    WOKEN = const offset_of!(Local, woken),
    INPUT = const offset_of!(Local, input),
    EXPIRED = const offset_of!(Local, expired),
    APIC = const apic::LOCAL,
    WAKE_VECTOR = const apic::WAKE_VECTOR,
    SERIAL_VECTOR = const apic::SERIAL_VECTOR,
    TIMER_VECTOR = const apic::TIMER_VECTOR,
    SPURIOUS_VECTOR = const apic::SPURIOUS_VECTOR,
    TABLE = const paging::TABLE,
    LARGE_PAGE = const paging::LARGE_PAGE,
    DIRECTORIES = const paging::DIRECTORIES,
    options(att_syntax),
);

global_asm!(include_str!("builtins.s"), options(att_syntax));

type Service = unsafe extern "C" fn();

unsafe extern "C" {
    fn service_wait();
    fn service_read();
    fn service_write();
    fn service_store();
    fn service_load();
    fn service_tsc();
    fn service_deadline();
    fn service_invalidate();
    fn service_off();
    static trampoline: u8;
    static trampoline_end: u8;
}

/// Runs a service in ring 0, with the SSE registers under watch if that was asked for.
///
/// # Safety
///
/// Any memory that the arguments name must be fit for what the service does to it.
unsafe fn call(service: Service, first: u64, second: u64, third: u64) -> u64 {
    let result;
    macro_rules! trap {
        ($($before:literal,)* ; $($after:literal,)* ; $($operands:tt)*) => {
            asm!(
                $($before,)* "lea r10, [rip]", "out dx, al", $($after,)*
                in("r11") service, in("rdi") first, in("rsi") second, in("rdx") third,
                lateout("rax") result, out("r10") _, $($operands)* clobber_abi("C"),
            )
        };
    }
    if let Some(mut registers) = sse::expected() {
        // SAFETY: as below, and `registers` has room for all sixteen.
        unsafe {
            trap!(
                ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "movups xmm\\n, [r8 + 16 * \\n]",
                ".endr", ;
                ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "movups [r8 + 16 * \\n], xmm\\n",
                ".endr", ;
                in("r8") registers.as_mut_ptr(),
            );
        }
        sse::verify(&registers);
    } else {
        // SAFETY: services change only the registers that a C function may, and the caller vouches
        // for their memory accesses.
        unsafe { trap!(;;) };
    }
    result
}

pub fn local(cpu: usize) -> &'static Local {
    // SAFETY: the areas are zeroed RAM that the linker script keeps free. Ring 0 writes the TSS
    // only before ring 3 starts, and the rest is atomic.
    unsafe { &*((FIRST_LOCAL + cpu as u64 * AREA_SIZE) as *const Local) }
}

/// Halts, unless an interrupt has come since the last call.
pub fn wait(cpu: usize) {
    // SAFETY: the service takes no arguments.
    unsafe { call(service_wait, 0, 0, 0) };
    local(cpu).woken.store(false, SeqCst);
}

/// Reads what COM1 has received, up to the end of a line, and returns its length.
#[expect(clippy::cast_possible_truncation, reason = "the result is at most the buffer's length")]
pub fn read_serial(buffer: &mut [u8]) -> usize {
    assert!(!buffer.is_empty());
    // SAFETY: the service writes within the buffer.
    unsafe { call(service_read, buffer.as_mut_ptr() as u64, buffer.len() as u64, 0) as usize }
}

pub fn write_port(port: u16, bytes: &[u8]) {
    assert!(!bytes.is_empty());
    // SAFETY: the service reads within the slice.
    unsafe { call(service_write, bytes.as_ptr() as u64, bytes.len() as u64, port.into()) };
}

/// Writes a register of an interrupt controller.
pub fn store(address: u32, value: u32) {
    assert!(address >= apic::IO);
    // SAFETY: no RAM lies at the address.
    unsafe { call(service_store, address.into(), value.into(), 0) };
}

/// Reads a register of an interrupt controller.
pub fn load(address: u32) -> u64 {
    // SAFETY: the first 4 GiB are mapped, and nothing is written.
    unsafe { call(service_load, address.into(), 0, 0) }
}

pub fn read_tsc() -> u64 {
    // SAFETY: the service touches no memory.
    unsafe { call(service_tsc, 0, 0, 0) }
}

/// Makes the TSC-deadline timer expire when the TSC reaches this value.
pub fn set_deadline(tsc: u64) {
    // SAFETY: the service touches no memory.
    unsafe { call(service_deadline, tsc, 0, 0) };
}

/// Drops this CPU's cached translation of an address.
pub fn invalidate(address: u64) {
    // SAFETY: the service touches no memory.
    unsafe { call(service_invalidate, address, 0, 0) };
}

pub fn power_off() -> ! {
    loop {
        // SAFETY: the service takes no arguments.
        unsafe { call(service_off, 0, 0, 0) };
    }
}

/// Copies the other CPUs' start-up code to a page that real mode reaches, and returns its number.
pub fn place_trampoline() -> u32 {
    const PAGE: u32 = 0x70;
    let start = &raw const trampoline;
    let length = (&raw const trampoline_end).addr() - start.addr();
    // SAFETY: the symbols enclose the code, and nothing of the guest's lies below 1 MiB.
    unsafe { start.copy_to_nonoverlapping((PAGE << 12) as *mut u8, length) };
    PAGE
}
