//! Lists of runs of pages, in ascending order. Unlike a bitmap, they cost nothing for a long run.

use std::ops::Range;

/// Adds a run that comes after all of `runs`, joined to the last if they touch.
#[cfg(any(target_os = "linux", feature = "fuzzing"))]
pub fn append(runs: &mut Vec<Range<u64>>, pages: Range<u64>) {
    match runs.last_mut() {
        Some(last) if last.end == pages.start => last.end = pages.end,
        _ => runs.push(pages),
    }
}

/// The parts of `runs` that `removed` does not cover. Both are in ascending order.
pub fn difference(runs: &[Range<u64>], removed: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut left = Vec::new();
    let mut removed = removed.iter().peekable();
    for run in runs {
        let mut start = run.start;
        while start < run.end {
            while removed.next_if(|cut| cut.end <= start).is_some() {}
            let cut = removed.peek().map_or(run.end..run.end, |&cut| cut.clone());
            if start < cut.start {
                left.push(start..cut.start.min(run.end));
            }
            start = cut.end;
        }
    }
    left
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::page_set::PageSet;

    #[test]
    fn the_difference_of_runs_is_that_of_their_pages() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut some_pages = || -> PageSet {
            let starts = (0..random.u8(..12)).map(|_| (random.u64(..200), random.u64(..40)));
            starts.map(|(start, count)| start..start + count).collect()
        };
        for _ in 0..500 {
            let all = some_pages();
            let removed = some_pages();
            let runs = |set: &PageSet| set.ranges().collect::<Vec<_>>();
            let found = difference(&runs(&all), &runs(&removed));
            let expected = all.ranges().flatten().filter(|page| !removed.contains(*page));
            assert!(found.into_iter().flatten().eq(expected));
        }
    }
}
