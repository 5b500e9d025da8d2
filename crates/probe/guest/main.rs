//! The probe guest: a PVH kernel that does as it is told on COM1.

#![no_std]
#![no_main]
// Cargo does not compile this crate, so the workspace's lints are repeated here.
#![deny(unsafe_code)]
#![warn(unused_qualifications, clippy::undocumented_unsafe_blocks, clippy::cast_lossless)]
#![warn(clippy::cast_possible_truncation, clippy::cast_possible_wrap, clippy::cast_sign_loss)]

mod apic;
#[allow(unsafe_code, reason = "reads boot tables by physical address")]
mod board;
mod console;
mod cpu;
#[allow(unsafe_code, reason = "reads and writes pages by physical address")]
mod page;
#[allow(unsafe_code, reason = "edits the live page tables")]
mod paging;
#[allow(unsafe_code, reason = "assembly, and calls into it")]
mod ring0;
#[path = "../shared/mod.rs"]
mod shared;
mod shell;
mod sse;
#[allow(unsafe_code, reason = "hands a command from one CPU to the others")]
mod team;

/// Where each CPU enters ring 3. Only CPU 0 is given the start info.
extern "C" fn start(cpu: usize, start_info: u64) -> ! {
    if cpu != 0 {
        apic::enable();
        team::follow(cpu);
    }
    paging::init();
    apic::enable();
    let board = board::Board::discover(start_info);
    team::assemble(board.cpus);
    shell::run(board)
}

/// Where an unexpected exception ends up.
extern "C" fn fault(vector: u64, instruction: u64, address: u64) -> ! {
    console::print_error("exception (vector, rip, cr2):", [vector, instruction, address]);
    ring0::power_off()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let (file, line) = info.location().map_or(("panic", 0), |at| (at.file(), at.line()));
    console::print_error(file, [line.into()]);
    ring0::power_off()
}
