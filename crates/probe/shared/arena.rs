//! The arena: the pages that commands act on, numbered from 0 and skipping the hole below 4 GiB.
//!
//! Page numbers go on past the RAM that the guest booted with, so they also name memory that was
//! added later.

/// The size of a page in bytes.
pub const PAGE_SIZE: u64 = 4096;
/// The guest-physical address of page 0. The guest's own code, tables and stacks lie below it.
pub const ARENA_START: u64 = 2 << 20;
/// The end of the guest-physical addresses that the guest maps.
pub const ADDRESS_LIMIT: u64 = 68 << 30;
/// One more than the highest page number.
pub const PAGE_LIMIT: u64 = (ADDRESS_LIMIT - HOLE_SIZE - ARENA_START) / PAGE_SIZE;

const HOLE_START: u64 = 3 << 30;
const HOLE_SIZE: u64 = 1 << 30;

/// The guest-physical address of a page.
pub const fn address_of(page: u64) -> u64 {
    let address = ARENA_START + page * PAGE_SIZE;
    if address < HOLE_START { address } else { address + HOLE_SIZE }
}

/// The page that holds a guest-physical address, if the address is in the arena.
pub const fn page_at(address: u64) -> Option<u64> {
    match address {
        ARENA_START..HOLE_START => Some((address - ARENA_START) / PAGE_SIZE),
        _ if address >= HOLE_START + HOLE_SIZE && address < ADDRESS_LIMIT => {
            Some((address - HOLE_SIZE - ARENA_START) / PAGE_SIZE)
        }
        _ => None,
    }
}
