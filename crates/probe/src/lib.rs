//! `probe`, a tiny PVH guest for tests and benchmarks, and a client for it.
//!
//! Boot [`IMAGE`] with 1 to 32 vCPUs and join a [`Probe`] to its COM1. The guest needs a local APIC,
//! an IOAPIC with COM1 on pin 4, and an ACPI MADT if it is to use more than one vCPU. It halts when
//! it has nothing to do, and works in ring 3, so it is fast even where ring 0 is emulated.
//!
//! Commands are lines of text (see [`Command`]), so they can also be typed at a console.

mod client;
#[path = "../shared/mod.rs"]
mod shared;

// Never compiled from here: the declaration leads rustfmt to the guest's source.
#[cfg(false)]
#[path = "../guest/main.rs"]
mod guest;

pub use client::{Duplex, Error, Info, Probe, Status};
pub use shared::arena::{ADDRESS_LIMIT, ARENA_START, PAGE_LIMIT, PAGE_SIZE, address_of, page_at};
pub use shared::command::{Command, Pages};
pub use shared::pattern::{Pattern, checksum};
pub use shared::work::Work;

/// The guest, as an ELF file with a PVH entry point.
pub static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe.elf"));

/// The bytes that [`Probe::fill`] and [`Probe::poke`] leave in `page`.
pub fn page_bytes(page: u64, seed: u64) -> Vec<u8> {
    Pattern::new(seed, page).words().flat_map(u64::to_le_bytes).collect()
}

/// What [`Probe::sum`] answers for these pages, each given with the seed that it holds.
pub fn expected_sum(pages: impl IntoIterator<Item = (u64, u64)>) -> u64 {
    let sums =
        pages.into_iter().map(|(page, seed)| checksum(page, Pattern::new(seed, page).words()));
    sums.fold(0, u64::wrapping_add)
}

/// What [`Probe::work`] answers if its span was filled with `seed` and not written since.
pub fn expected_digest(work: Work, seed: u64) -> u64 {
    Work::digest(work.pages().map(|page| Pattern::new(seed, page).word(Work::WORD)))
}
