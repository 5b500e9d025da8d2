//! Seeded page contents and their checksum.

/// The number of 64-bit words in a page.
pub const WORDS: u64 = 512;

/// Scrambles a number, one to one.
pub const fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    value = (value ^ (value >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value ^ (value >> 32)
}

/// The contents of one page under one seed.
///
/// Seed 0 gives zeros. Any other gives no zero word, starts with the seed itself, and differs from
/// page to page, so a page that turns up in the wrong place is noticed.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    seed: u64,
    step: u64,
}

impl Pattern {
    /// The pattern of `page` under `seed`.
    pub const fn new(seed: u64, page: u64) -> Self {
        Self { seed, step: if seed == 0 { 0 } else { mix(mix(seed) ^ page) | 1 } }
    }

    /// The word at `index`.
    pub const fn word(self, index: u64) -> u64 {
        if index == 0 { self.seed } else { self.step.wrapping_mul(index) }
    }

    /// Every word, in order.
    pub fn words(self) -> impl Iterator<Item = u64> {
        (0..WORDS).map(move |index| self.word(index))
    }
}

/// The checksum of one page. A range's checksum is the wrapping sum of its pages'.
pub fn checksum(page: u64, words: impl Iterator<Item = u64>) -> u64 {
    mix(words.fold(!page, |sum, word| (sum.rotate_left(23) ^ word).wrapping_mul(0x0100_0000_01b3)))
}
