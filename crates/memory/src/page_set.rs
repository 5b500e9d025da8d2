//! A set of page numbers, whose size follows its members and not the RAM or disk that they are of.

use std::collections::BTreeMap;
use std::ops::Range;

const BITS: u64 = u64::BITS as u64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PageSet {
    /// The words of a bitmap that have a bit set, by index.
    words: BTreeMap<u64, u64>,
}

impl PageSet {
    pub fn insert(&mut self, mut pages: Range<u64>) {
        while !pages.is_empty() {
            let count = (BITS - pages.start % BITS).min(pages.end - pages.start);
            let bits = (u64::MAX >> (BITS - count)) << (pages.start % BITS);
            self.insert_word(pages.start / BITS, bits);
            pages.start += count;
        }
    }

    pub fn insert_word(&mut self, index: u64, bits: u64) {
        if bits != 0 {
            *self.words.entry(index).or_default() |= bits;
        }
    }

    /// Takes `pages` out, and returns those of them that were members.
    pub fn remove(&mut self, pages: Range<u64>) -> Self {
        let removed = self.within(pages);
        for (index, bits) in removed.words() {
            match self.word(index) & !bits {
                0 => self.words.remove(&index),
                rest => self.words.insert(index, rest),
            };
        }
        removed
    }

    /// The members that are among `pages`.
    pub fn within(&self, pages: Range<u64>) -> Self {
        let mut found = Self::default();
        for (index, bits) in self.words.range(pages.start / BITS..pages.end.div_ceil(BITS)) {
            // The bits of this word that stand for `page` and all above it.
            let from = |page: u64| match page.saturating_sub(index * BITS) {
                bit @ ..BITS => u64::MAX << bit,
                _ => 0,
            };
            found.insert_word(*index, bits & from(pages.start) & !from(pages.end));
        }
        found
    }

    pub fn word(&self, index: u64) -> u64 {
        self.words.get(&index).copied().unwrap_or(0)
    }

    pub fn words(&self) -> impl Iterator<Item = (u64, u64)> {
        self.words.iter().map(|(index, bits)| (*index, *bits))
    }

    pub fn add_all(&mut self, other: &Self) {
        for (index, bits) in other.words() {
            self.insert_word(index, bits);
        }
    }

    pub fn contains(&self, page: u64) -> bool {
        self.word(page / BITS) >> (page % BITS) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn len(&self) -> u64 {
        self.words.values().map(|bits| u64::from(bits.count_ones())).sum()
    }

    /// The members, as the fewest ranges, in order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let mut pieces = self.words().flat_map(runs_in_word).peekable();
        std::iter::from_fn(move || {
            let mut range = pieces.next()?;
            while let Some(next) = pieces.next_if(|next| next.start == range.end) {
                range.end = next.end;
            }
            Some(range)
        })
    }
}

fn runs_in_word((index, mut bits): (u64, u64)) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = (bits != 0).then(|| bits.trailing_zeros())?;
        let end = start + (bits >> start).trailing_ones();
        bits &= u64::MAX.checked_shl(end).unwrap_or(0);
        Some(index * BITS + u64::from(start)..index * BITS + u64::from(end))
    })
}

impl FromIterator<Range<u64>> for PageSet {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut set = Self::default();
        for range in ranges {
            set.insert(range);
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut set, mut plain) = (PageSet::default(), BTreeSet::new());
        for _ in 0..60 {
            let start = random.u64(..5000);
            let range = start..start + random.u64(..150);
            if random.u8(..3) == 0 {
                let removed = plain.extract_if(range.clone(), |_| true);
                assert!(set.remove(range).ranges().flatten().eq(removed));
            } else {
                plain.extend(range.clone());
                set.insert(range);
            }
            assert!(set.ranges().flatten().eq(plain.iter().copied()));
            assert!(
                set.ranges().all(|range| set.contains(range.start) && !set.contains(range.end))
            );
            assert_eq!(set.len(), plain.len() as u64);
        }
    }
}
