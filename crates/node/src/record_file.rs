//! The file that holds a VM's record.
//!
//! It has two slots, and each change is written to one and then to the other. So a reader needs no
//! lock, a crash leaves the record from before the change or after it, and damage to one slot loses
//! nothing. There is no rename, which would make the file system start a write to disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ramet_protocol::wire;
use ramet_snapshot::{Error, Result};
use serde_bytes::{ByteBuf, Bytes};

use crate::record::Record;
use crate::record_format::{decode, encode};

const SLOT_OFFSETS: [u64; 2] = [0, 8 << 20];
/// A slot looks damaged while it is being written, so readers look again.
const READ_ATTEMPTS: usize = 3;

/// How the two slots stand to each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Copies {
    Equal,
    /// A write was cut off between them, or the first release wrote them.
    OneIsOlder,
    OneIsDamaged,
}

enum Slot {
    NeverWritten,
    Damaged(Error),
    Sound { record: Box<Record>, version: u32 },
}

/// Nothing if no record was ever written.
pub fn read(file: &File) -> Result<Option<(Record, Copies)>> {
    let mut outcome = read_once(file);
    for _ in 1..READ_ATTEMPTS {
        if matches!(outcome, Ok(Some((_, Copies::OneIsDamaged))) | Err(Error::Damaged(_))) {
            outcome = read_once(file);
        }
    }
    outcome
}

pub fn write(file: &File, record: &mut Record) -> Result<()> {
    record.serial += 1;
    let mut bytes = Vec::new();
    wire::encode(&Bytes::new(&encode(record)?), &mut bytes);
    for offset in SLOT_OFFSETS {
        file.write_all_at(&bytes, offset)?;
    }
    Ok(())
}

/// Whether nobody has stored a change since `record` was stored.
pub fn is_latest(file: &File, record: &Record) -> bool {
    let first = read_slot(file, SLOT_OFFSETS[0]);
    matches!(first, Ok(Slot::Sound { record: stored, .. }) if stored.serial == record.serial)
}

fn read_once(file: &File) -> Result<Option<(Record, Copies)>> {
    let first = read_slot(file, SLOT_OFFSETS[0])?;
    let second = read_slot(file, SLOT_OFFSETS[1])?;
    match (first, second) {
        (Slot::Sound { record: first, .. }, Slot::Sound { record: second, .. }) => {
            let copies =
                if first.serial == second.serial { Copies::Equal } else { Copies::OneIsOlder };
            Ok(Some((*std::cmp::max_by_key(first, second, |record| record.serial), copies)))
        }
        (Slot::NeverWritten, Slot::NeverWritten) => Ok(None),
        // The very first write of the first release filled only one slot.
        (Slot::NeverWritten, Slot::Sound { record, version: 1 }) if record.serial == 1 => {
            Ok(Some((*record, Copies::OneIsOlder)))
        }
        // Later ones took the slots in turn, so the one that is left may be out of date.
        (Slot::Sound { version: 1, .. }, _) | (_, Slot::Sound { version: 1, .. }) => {
            Err(Error::Damaged("one of its two slots is damaged".into()))
        }
        (Slot::Sound { record, .. }, _) | (_, Slot::Sound { record, .. }) => {
            Ok(Some((*record, Copies::OneIsDamaged)))
        }
        (Slot::Damaged(error), _) | (_, Slot::Damaged(error)) => Err(error),
    }
}

fn read_slot(file: &File, offset: u64) -> Result<Slot> {
    let bytes: ByteBuf = match wire::receive(positioned_io::Cursor::new_pos(file, offset)) {
        Ok(bytes) => bytes,
        Err(error) if error.raw_os_error().is_some() => return Err(error.into()),
        Err(_) if is_blank(file, offset)? => return Ok(Slot::NeverWritten),
        Err(_) => return Ok(Slot::Damaged(Error::Damaged("it is not a VM's record".into()))),
    };
    Ok(match decode(&bytes) {
        Ok((record, version)) => Slot::Sound { record: Box::new(record), version },
        Err(error) => Slot::Damaged(error),
    })
}

fn is_blank(file: &File, offset: u64) -> io::Result<bool> {
    let mut start = [0; 64];
    file.read_at(&mut start, offset).map(|_| start == [0; 64])
}
