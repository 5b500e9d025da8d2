//! How much of the host's disk a VM may fill.

use serde::{Deserialize, Serialize};

/// While the host is low on space, a VM may write this fraction of what is still free.
const LOW_SPACE_SHARE: u64 = 8;

/// Limits on what a VM writes to its disk. A VM that reaches one keeps running, and its disk waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskLimits {
    /// The most that its own writes may take on the host. The default is its disk's size.
    pub max_written_bytes: Option<u64>,
    /// Free space to leave on the host. Below it, the VM may write an eighth of what is still free.
    /// So one that writes without end is soon held back, and one that writes little goes on.
    pub reserve_bytes: Option<u64>,
}

/// Applies [`DiskLimits`] to one write after another.
#[derive(Debug, Default)]
pub struct Allowance {
    pub limits: DiskLimits,
    written_while_low: u64,
}

impl Allowance {
    /// Whether a VM whose writes take `used` bytes may add `wanted` more. `free` gives the host's
    /// free space, and is called only if that matters.
    pub fn admit(&mut self, used: u64, wanted: u64, free: impl FnOnce() -> u64) -> bool {
        if self.limits.max_written_bytes.is_some_and(|max| used + wanted > max) {
            return false;
        }
        let Some(reserve) = self.limits.reserve_bytes else { return true };
        let free = free();
        if free.saturating_sub(wanted) >= reserve {
            self.written_while_low = 0;
            return true;
        }
        let fits = self.written_while_low + wanted <= free / LOW_SPACE_SHARE;
        if fits {
            self.written_while_low += wanted;
        }
        fits
    }

    /// Starts afresh, once all that the VM wrote has been dropped.
    pub fn reset(&mut self) {
        self.written_while_low = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowance(max_written_bytes: Option<u64>, reserve_bytes: Option<u64>) -> Allowance {
        Allowance { limits: DiskLimits { max_written_bytes, reserve_bytes }, written_while_low: 0 }
    }

    #[test]
    fn a_vm_writes_up_to_its_limit_and_no_further() {
        let mut allowance = allowance(Some(100), None);
        assert!(allowance.admit(90, 10, || unreachable!()));
        assert!(!allowance.admit(91, 10, || unreachable!()));
    }

    #[test]
    fn below_the_reserve_only_the_vm_that_keeps_writing_is_held_back() {
        let mut greedy = allowance(None, Some(1000));
        let mut free = 5000;
        while greedy.admit(0, 10, || free) {
            free -= 10;
        }
        assert_eq!(free, 890);
        assert!(allowance(None, Some(1000)).admit(0, 100, || free));
        assert!(greedy.admit(0, 10, || 2000), "it goes on when there is room");
    }
}
