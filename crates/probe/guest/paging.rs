//! The page tables: an identity map, and a window of one page that can be pointed anywhere.

use crate::ring0;
use crate::shared::arena::{ADDRESS_LIMIT, address_of};

/// Present, writable, open to ring 3, and already accessed so that the CPU never writes the entry.
pub const TABLE: u64 = 0x27;
const PAGE: u64 = TABLE | 0x40;
pub const LARGE_PAGE: u64 = PAGE | 0x80;
pub const DIRECTORIES: u64 = (ADDRESS_LIMIT >> 30) + 1;

const WINDOW: u64 = ADDRESS_LIMIT;

unsafe extern "C" {
    static mut directories: u64;
    static mut window_table: u64;
}

/// Completes the tables, and points the window at page 0.
pub fn init() {
    let set = |address: u64, entry| {
        // SAFETY: the directories have an entry for each 2 MiB up to the window's, and only
        // entries that were absent are written.
        unsafe { (&raw mut directories).add((address >> 21) as usize).write_volatile(entry) };
    };
    for address in (1..ADDRESS_LIMIT >> 21).map(|index| index << 21) {
        set(address, address | LARGE_PAGE);
    }
    set(WINDOW, &raw const window_table as u64 | TABLE);
    map_window(0);
}

/// Only CPU 0 uses the window, so no other TLB needs flushing.
pub fn map_window(page: u64) {
    // SAFETY: the entry maps only the window, to which no reference exists.
    unsafe { (&raw mut window_table).write_volatile(address_of(page) | PAGE) };
    ring0::invalidate(WINDOW);
}

pub fn read_window() -> u64 {
    // SAFETY: the window always maps an arena page.
    unsafe { (WINDOW as *const u64).read_volatile() }
}
