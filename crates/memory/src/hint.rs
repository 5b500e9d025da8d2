//! The pages that a snapshot's clones are expected to touch. It is only ever advice.

use std::ops::Range;

use ramet_snapshot::{Section, Sections, batches};
use serde::{Deserialize, Serialize};

use crate::page_set::PageSet;
use crate::runs::append;

/// The most pages that a hint makes private ahead of need: 16 MiB.
pub const MAX_COPIED: u64 = 4096;
/// The most that it has read, which stay shared: 256 MiB.
const MAX_READ: u64 = 65536;
const MAX_RUNS: usize = 8192;
/// A clone may touch this many pages more or less, and still be doing the same job.
const SLACK: u64 = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Touched {
    pub written: Vec<Range<u64>>,
    pub read: Vec<Range<u64>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hint {
    /// What a guest touches as it wakes, whatever it goes on to do.
    pub waking: Touched,
    pub later: Touched,
    /// That of the clone that this was learnt from.
    pub footprint: Footprint,
}

/// How much a clone did, in pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    /// Those that a hint brought in count too.
    pub private: u64,
    /// Those of the hint's written pages that differ from the snapshot.
    pub changed: u64,
}

impl Footprint {
    /// Whether `other` is of about the same job: not half as much again, and not under half.
    pub fn fits(self, other: Self) -> bool {
        other.private.saturating_sub(self.private) <= self.private / 2 + SLACK
            && self.changed / 2 <= other.changed + SLACK
    }
}

impl Section for Hint {
    const KIND: &'static str = "hint";
    const VERSION: u32 = 1;
}

impl Hint {
    /// With every run and all of its bookkeeping, it is smaller than this.
    pub const MAX_BYTES: usize = 256 << 10;

    /// `waking` are those of `touched` that came first.
    pub fn new(touched: &PageSet, waking: &PageSet, written: &PageSet) -> Self {
        let mut hint = Self::default();
        for page in touched.ranges().flatten() {
            let stage = if waking.contains(page) { &mut hint.waking } else { &mut hint.later };
            let runs = if written.contains(page) { &mut stage.written } else { &mut stage.read };
            append(runs, page..page + 1);
        }
        hint.within(u64::MAX)
    }

    /// Any VMM of the snapshot can write these bytes, so nothing in them is trusted.
    pub fn parse(bytes: &[u8], ram_pages: u64) -> Option<Self> {
        let sections = Sections::from_bytes(bytes).ok()?;
        let hint: Self = sections.get().ok()?;
        Some(hint.within(ram_pages))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut sections = Sections::default();
        sections.put(self);
        sections.to_bytes().expect("a hint is small")
    }

    pub fn written(&self) -> impl Iterator<Item = u64> {
        self.waking.written.iter().chain(&self.later.written).cloned().flatten()
    }

    /// Keeps what is inside RAM and the limits, in runs that are each quick to bring in.
    fn within(self, ram_pages: u64) -> Self {
        let mut copied = MAX_COPIED;
        let mut read = MAX_READ;
        let mut runs = MAX_RUNS;
        let mut cut = |list: Vec<Range<u64>>, pages: &mut u64| {
            let inside = list.into_iter().filter(|run| run.start < run.end && run.end <= ram_pages);
            let affordable = inside.flat_map(batches).map_while(|run| {
                *pages = pages.checked_sub(run.end - run.start)?;
                runs = runs.checked_sub(1)?;
                Some(run)
            });
            affordable.collect()
        };
        let [waking, later] = [self.waking, self.later].map(|stage| Touched {
            written: cut(stage.written, &mut copied),
            read: cut(stage.read, &mut read),
        });
        Self { waking, later, ..self }
    }
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init, reason = "they are lists of ranges")]
mod tests {
    use super::*;

    fn learnt() -> Hint {
        let set = |pages| PageSet::from_iter([pages]);
        Hint::new(&set(0..400), &set(0..150), &set(100..300))
    }

    #[test]
    fn pages_are_sorted_by_when_and_how_they_were_touched() {
        let hint = Hint::parse(&learnt().to_bytes(), 400).unwrap();
        assert_eq!(hint.waking, Touched { written: vec![100..150], read: vec![0..100] });
        assert_eq!(hint.later, Touched { written: vec![150..300], read: vec![300..400] });
    }

    #[test]
    fn a_clone_that_does_much_more_or_much_less_does_not_fit() {
        let learnt = Footprint { private: 500, changed: 400 };
        for (private, changed, fits) in [(600, 320, true), (1000, 400, false), (500, 10, false)] {
            assert_eq!(learnt.fits(Footprint { private, changed }), fits, "{private}, {changed}");
        }
    }

    #[test]
    fn a_hostile_hint_stays_inside_ram_and_the_limits() {
        let scattered = (0..1 << 15).map(|page| page << 9..(page << 9) + 1).collect();
        let later = Touched { written: vec![7..u64::MAX, 0..1 << 24], read: scattered };
        let hint = Hint::parse(&Hint { later, ..Hint::default() }.to_bytes(), 1 << 24).unwrap();
        assert!(hint.written().eq(0..MAX_COPIED));
        assert!(hint.later.read.len() < MAX_RUNS && hint.to_bytes().len() < Hint::MAX_BYTES);
    }
}
