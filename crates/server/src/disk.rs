//! Keeps sandboxes from filling the host's disk.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ramet_manager::DiskLimits;

use crate::error::{Error, Result};
use crate::settings::SettingNames;
use crate::sync::lock;

const LARGEST_DEFAULT_RESERVE: u64 = 4 << 30;
/// Faster than sandboxes fill a disk.
const MAX_BYTES_PER_SECOND: u64 = 4 << 30;
const MAX_SECONDS_UNCHECKED: u64 = 30;

/// Decides whether a sandbox or a snapshot may be made.
#[derive(Default)]
pub struct ReserveCheck {
    /// Asking the emulated host for its free space adds a sixth to a create, so an answer stands
    /// for as long as it would take to write the room that it showed.
    has_room_until: Mutex<Option<Instant>>,
}

/// The limits for new sandboxes: those that the operator `set`, and defaults for the rest.
///
/// The defaults are shares of the space that is `free`, so they leave room to work on any disk, and
/// no one sandbox can take the server down to its reserve.
pub fn limits(set: DiskLimits, free: u64) -> DiskLimits {
    let reserve = set.reserve_bytes.unwrap_or(LARGEST_DEFAULT_RESERVE.min(free / 4));
    // A server that starts with less than its reserve may have room later.
    let usable = free.saturating_sub(reserve).max(free / 2);
    DiskLimits {
        reserve_bytes: Some(reserve),
        max_written_bytes: Some(set.max_written_bytes.unwrap_or(usable / 2)),
    }
}

impl ReserveCheck {
    pub fn run(
        &self,
        limits: DiskLimits,
        free_bytes: impl FnOnce() -> Result<u64>,
        names: &SettingNames,
    ) -> Result<()> {
        if lock(&self.has_room_until).is_some_and(|until| Instant::now() < until) {
            return Ok(());
        }
        let reserve = limits.reserve_bytes.unwrap_or(0);
        let free = free_bytes()?;
        let Some(room) = free.checked_sub(reserve) else {
            return Err(Error::limit_reached(format_args!(
                "the host's disk has {} MiB free, and this server keeps {} MiB in reserve; kill \
                 sandboxes, delete snapshots, or lower {}",
                free >> 20,
                reserve >> 20,
                names.disk_reserve
            )));
        };
        let seconds = (room / MAX_BYTES_PER_SECOND).min(MAX_SECONDS_UNCHECKED);
        *lock(&self.has_room_until) = Some(Instant::now() + Duration::from_secs(seconds));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_any_disk_takes_new_sandboxes_after_one_has_written_all_that_it_may() {
        for free in [64 << 20, 1 << 30, 20 << 30, 4 << 40] {
            let limits = limits(DiskLimits::default(), free);
            let written = limits.max_written_bytes.unwrap();
            assert!(written > free / 4 && limits.reserve_bytes > Some(0), "{limits:?}");
            let check =
                |free| ReserveCheck::default().run(limits, || Ok(free), &SettingNames::default());
            check(free - written).unwrap();
            check(1 << 20).unwrap_err();
        }
    }

    #[test]
    fn limits_that_the_operator_set_stay() {
        let set = DiskLimits { max_written_bytes: Some(5), reserve_bytes: Some(0) };
        assert_eq!(limits(set, 1 << 30), set);
    }
}
