//! Remembers which layer files have been checked whole since the host booted.
//!
//! A mapped file is read by the guest directly, and a version 1 layer has one hash for all of its
//! pages. Both have to be checked before use, which takes too long to do for every clone.
//!
//! What is remembered is a *stamp*: a hash of the host's boot id and the file's inode, size and
//! modification time. A reboot, a write or a copy changes it, and a new hard link does not. Stamps
//! are kept in one hash table of fixed size, so nothing ever has to be cleaned up. The table is only
//! a cache: losing any of it costs a second check.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use ramet_core::random_bytes;

const FILE: &str = "checked-layers.cache";
const BUCKETS: u64 = 4096;
const STAMPS_PER_BUCKET: usize = 16;

type Bucket = [[u8; 16]; STAMPS_PER_BUCKET];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp([u8; 16]);

impl Stamp {
    fn bucket_offset(self) -> u64 {
        let bucket = u64::from(u16::from_le_bytes([self.0[0], self.0[1]])) % BUCKETS;
        bucket * size_of::<Bucket>() as u64
    }
}

#[derive(Debug)]
pub struct CheckedLayers {
    path: PathBuf,
    boot_id: OnceLock<String>,
}

impl CheckedLayers {
    pub fn new(home: &Path) -> Self {
        Self { path: home.join(FILE), boot_id: OnceLock::new() }
    }

    /// As it would be after the host had booted again.
    #[cfg(test)]
    pub fn after_reboot(home: &Path) -> Self {
        Self { path: home.join(FILE), boot_id: ramet_core::Id::random().to_string().into() }
    }

    pub fn boot_id(&self) -> io::Result<&str> {
        if let Some(id) = self.boot_id.get() {
            return Ok(id);
        }
        let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(self.boot_id.get_or_init(|| id))
    }

    /// Take it before the check, so that a change during the check is noticed the next time.
    pub fn stamp(&self, file: &File) -> io::Result<Stamp> {
        let status = file.metadata()?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.boot_id()?.as_bytes());
        for number in [status.dev(), status.ino(), status.len()] {
            hasher.update(&number.to_le_bytes());
        }
        for number in [status.mtime(), status.mtime_nsec()] {
            hasher.update(&number.to_le_bytes());
        }
        let mut stamp = [0; 16];
        hasher.finalize_xof().fill(&mut stamp);
        Ok(Stamp(stamp))
    }

    pub fn contains(&self, stamp: Stamp) -> bool {
        File::open(&self.path).is_ok_and(|table| read_bucket(&table, stamp).contains(&stamp.0))
    }

    pub fn insert(&self, stamp: Stamp) {
        let mut options = File::options();
        let Ok(table) = options.read(true).write(true).create(true).mode(0o600).open(&self.path)
        else {
            return;
        };
        let free = read_bucket(&table, stamp).iter().position(|slot| *slot == [0; 16]);
        let slot = free.unwrap_or_else(|| usize::from(random_bytes::<1>()[0]) % STAMPS_PER_BUCKET);
        _ = table
            .write_all_at(&stamp.0, stamp.bucket_offset() + (slot * size_of::<Stamp>()) as u64);
    }

    /// For a file that has turned out to be damaged, though its stamp has not changed.
    pub fn remove(&self, stamp: Stamp) {
        let Ok(table) = File::options().read(true).write(true).open(&self.path) else { return };
        let bucket = read_bucket(&table, stamp);
        let kept = bucket.map(|slot| if slot == stamp.0 { [0; 16] } else { slot });
        _ = table.write_all_at(kept.as_flattened(), stamp.bucket_offset());
    }

    /// For a file that was just written, and whose hashes were taken from the very same bytes.
    pub fn insert_new(&self, file: &File) -> io::Result<()> {
        // File times are coarse, so a change right after ours could otherwise leave the same one.
        file.set_modified(SystemTime::now() - Duration::from_secs(1))?;
        self.insert(self.stamp(file)?);
        Ok(())
    }
}

/// What cannot be read is empty.
fn read_bucket(table: &File, stamp: Stamp) -> Bucket {
    let mut bucket = [[0; 16]; STAMPS_PER_BUCKET];
    _ = table.read_at(bucket.as_flattened_mut(), stamp.bucket_offset());
    bucket
}
