//! Waiting for room on the host's disk.
//!
//! While the VM's disk waits, the VMM holds an `flock` on the overlay file. That is how `ls` finds
//! out, since a lock needs no free space, and does not outlive the process.

use std::time::{Duration, Instant};

use ramet_devices::DiskError;
use ramet_devices::virtio::Block;
use rustix::fs::FlockOperation;

use crate::error::{Error, Result};
use crate::machine::Peripherals;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct DiskWait {
    /// When to try the stalled request again, if there is one.
    retry_at: Option<Instant>,
}

impl DiskWait {
    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn is_waiting(&self) -> bool {
        self.retry_at.is_some()
    }

    /// Notices a stall, and retries when it is time. An error is a damaged layer, and ends the VM.
    pub fn update(&mut self, devices: &Peripherals) -> Result<()> {
        let is_due = self.retry_at.is_some_and(|at| at <= Instant::now());
        if !devices.take_disk_stall() && !is_due {
            return Ok(());
        }
        devices.block.drive(Block::retry);
        devices.block.with_device(|block| self.note(block))
    }

    /// Takes over the device's present state.
    pub fn note(&mut self, block: &Block) -> Result<()> {
        let waiting = match block.stall() {
            None => false,
            Some(DiskError::NoRoom) => true,
            Some(damage) => return Err(Error::fatal(damage)),
        };
        match (self.is_waiting(), waiting) {
            (false, false) => return Ok(()),
            (false, true) => tracing::warn!("the disk is waiting for room on the host"),
            (true, false) => tracing::info!("the disk has room again"),
            (true, true) => {}
        }
        let operation =
            if waiting { FlockOperation::NonBlockingLockExclusive } else { FlockOperation::Unlock };
        // Someone who is looking may hold the lock just now. The next retry takes it.
        _ = rustix::fs::flock(block.disk.overlay(), operation);
        self.retry_at = waiting.then(|| Instant::now() + RETRY_INTERVAL);
        Ok(())
    }
}
