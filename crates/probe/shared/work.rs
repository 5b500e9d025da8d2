//! A workload that touches scattered pages.

use super::pattern::mix;

/// Reads one word from each of `reads` distinct pages, and adds 1 to it in the first `writes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// Works that differ only in this have four pages of every five in common.
    pub variant: u64,
    /// Works that differ in this choose unrelated pages.
    pub seed: u64,
    /// How many pages are read.
    pub reads: u64,
    /// How many of those are also written.
    pub writes: u64,
    /// Pages are chosen below this number.
    pub span: u64,
}

impl Default for Work {
    /// The benchmark's workload: 8 MiB read and 2 MiB written, out of 256 MiB.
    fn default() -> Self {
        Self { variant: 0, seed: 0, reads: 2048, writes: 512, span: 65536 }
    }
}

impl Work {
    /// The index of the word that is touched in each page.
    pub const WORD: u64 = 1;

    /// The pages in the order that they are touched. Needs `reads <= span`.
    pub fn pages(self) -> impl Iterator<Item = u64> {
        let (own, spare) = (self.reads / 5, self.span - self.reads);
        (0..self.reads).map(move |index| {
            let varies = self.variant != 0 && index % 5 == 4 && spare >= own;
            self.shuffle(if varies {
                self.reads + ((self.variant - 1) % spare * own + index / 5) % spare
            } else {
                index
            })
        })
    }

    /// Folds the words that were read into the guest's answer, which is short because each byte on
    /// the serial port costs an exit.
    pub fn digest(words: impl Iterator<Item = u64>) -> u64 {
        mix(words.fold(0, u64::wrapping_add)) % 10_000
    }

    /// Permutes `0..span`: scrambles within the next power of two until the result is in range.
    fn shuffle(self, mut index: u64) -> u64 {
        let mask = self.span.next_power_of_two() - 1;
        let shift = mask.count_ones() / 2 + 1;
        let key = mix(!self.seed);
        loop {
            for round in 0..3 {
                index = index.wrapping_mul(0x9e37_79b1).wrapping_add(key >> (round * 16)) & mask;
                index ^= index >> shift;
            }
            if index < self.span {
                return index;
            }
        }
    }
}
