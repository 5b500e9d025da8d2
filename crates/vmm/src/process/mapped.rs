//! Notices a change to the files that RAM is mapped from.
//!
//! The manager checks them before a VM starts. If one changes afterwards the guest can see it, and
//! nothing can prevent that. But the damage must not get into a snapshot, or into a later episode.

use std::io;
use std::sync::Arc;

use ramet_snapshot::{Chain, Layer};

use crate::error::Result;

/// A file's size and modification time.
type Stamp = (i64, i64, u64);

pub struct MappedLayers {
    chain: Arc<Chain>,
    /// For each layer, its stamp when it was last known to be sound.
    stamps: Vec<Stamp>,
}

impl MappedLayers {
    pub fn new(chain: Arc<Chain>) -> io::Result<Self> {
        let stamps = chain.layers().iter().map(stamp).collect::<io::Result<_>>()?;
        Ok(Self { chain, stamps })
    }

    /// Checks each file that has changed since it was last known to be sound.
    pub fn check(&mut self) -> Result<()> {
        for (layer, known) in self.chain.layers().iter().zip(&mut self.stamps) {
            let now = stamp(layer)?;
            if now != *known {
                layer.verify()?;
                *known = now;
            }
        }
        Ok(())
    }
}

fn stamp(layer: &Layer) -> io::Result<Stamp> {
    let stat = rustix::fs::fstat(layer.file())?;
    Ok((stat.st_size, stat.st_mtime, stat.st_mtime_nsec))
}
