//! Access to arena pages.
//!
//! Every access is a plain 8-byte load or store, which any hypervisor's instruction emulator can
//! complete when the page is not registered yet.

use crate::shared::arena::address_of;
use crate::shared::pattern::{self, Pattern, WORDS};
use crate::shared::work::Work;

fn load(page: u64, index: u64) -> u64 {
    // SAFETY: parsing keeps pages within the mapped arena, where no Rust object lives.
    unsafe { ((address_of(page) + 8 * index) as *const u64).read_volatile() }
}

fn store(page: u64, index: u64, word: u64) {
    // SAFETY: as in `load`.
    unsafe { ((address_of(page) + 8 * index) as *mut u64).write_volatile(word) }
}

fn words(page: u64) -> impl Iterator<Item = u64> {
    (0..WORDS).map(move |index| load(page, index))
}

pub fn fill(page: u64, seed: u64) {
    let pattern = Pattern::new(seed, page);
    (0..WORDS).for_each(|index| store(page, index, pattern.word(index)));
}

pub fn holds(page: u64, seed: u64) -> bool {
    words(page).eq(Pattern::new(seed, page).words())
}

/// The seed whose pattern the page holds, if any.
pub fn seed(page: u64) -> Option<u64> {
    Some(load(page, 0)).filter(|&seed| holds(page, seed))
}

pub fn checksum(page: u64) -> u64 {
    pattern::checksum(page, words(page))
}

pub fn work(work: Work) -> u64 {
    Work::digest(work.pages().zip(0..).map(|(page, index)| {
        let word = load(page, Work::WORD);
        if index < work.writes {
            store(page, Work::WORD, word.wrapping_add(1));
        }
        word
    }))
}
