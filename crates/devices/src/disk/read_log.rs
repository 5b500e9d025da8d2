//! The pages that a guest has read from its disk's layers, in the order that it read them.

use std::ops::Range;

/// What a guest reads after this many runs is not noted.
const MAX_RUNS: usize = 16384;

#[derive(Debug, Default)]
pub struct ReadLog(Vec<Range<u64>>);

impl ReadLog {
    pub fn add(&mut self, page: u64) {
        let has_room = self.0.len() < MAX_RUNS;
        match self.0.last_mut() {
            Some(last) if last.end == page => last.end += 1,
            _ if has_room => self.0.push(page..page + 1),
            _ => {}
        }
    }

    pub fn take(&mut self) -> Vec<Range<u64>> {
        std::mem::take(&mut self.0)
    }
}
