//! The maps of sparse files, in the old GNU form and in PAX forms 0.0, 0.1 and 1.0.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use crate::entry::padding;
use crate::error::invalid;
use crate::records::{PaxRecords, number};

/// 16 bytes of memory each.
const MAX_EXTENTS: usize = 1 << 18;
/// The digits of the largest number.
const MAX_LINE: usize = 20;

/// Which parts of a file the archive holds. The rest reads as zeros.
#[derive(Default)]
pub(crate) struct SparseMap {
    pub size: u64,
    /// In ascending order, and none is empty.
    pub extents: VecDeque<Range<u64>>,
}

impl SparseMap {
    pub fn dense(size: u64) -> Self {
        let mut extents = VecDeque::new();
        if size > 0 {
            extents.push_back(0..size);
        }
        Self { size, extents }
    }

    /// `input` is at the end of `header`, which further blocks of the map may follow.
    pub fn of_gnu(header: &GnuHeader, mut input: impl Read) -> io::Result<Self> {
        let mut map =
            Self { size: header.real_size().map_err(|_| malformed())?, ..Self::default() };
        let mut add = |slots: &[GnuSparseHeader]| {
            slots.iter().take_while(|slot| !slot.is_empty()).try_for_each(|slot| {
                let offset = slot.offset().map_err(|_| malformed())?;
                let length = slot.length().map_err(|_| malformed())?;
                map.add(offset, length)
            })
        };
        add(&header.sparse)?;
        let mut more = header.is_extended();
        while more {
            let mut block = GnuExtSparseHeader::new();
            input.read_exact(block.as_mut_bytes()).map_err(cut_off)?;
            add(block.sparse())?;
            more = block.is_extended();
        }
        Ok(map)
    }

    /// None if the file is not sparse. Form 1.0 has its map at the start of `content`.
    pub fn of_pax(
        records: &PaxRecords,
        content: &mut io::Take<impl Read>,
    ) -> io::Result<Option<Self>> {
        let size = records.get("GNU.sparse.realsize").or_else(|| records.get("GNU.sparse.size"));
        let Some(size) = size else { return Ok(None) };
        let mut map = Self { size: number(size)?, ..Self::default() };
        match (records.get("GNU.sparse.major"), records.get("GNU.sparse.minor")) {
            (Some(b"1"), Some(b"0")) => {
                let before = content.limit();
                for _ in 0..line(content)? {
                    map.add(line(content)?, line(content)?)?;
                }
                let rest = padding(before - content.limit());
                io::copy(&mut content.take(rest), &mut io::sink())?;
            }
            (None | Some(b"0"), _) => {
                let mut numbers = records
                    .all(&["GNU.sparse.map", "GNU.sparse.offset", "GNU.sparse.numbytes"])
                    .filter(|list| !list.is_empty())
                    .flat_map(|list| list.split(|&byte| byte == b','))
                    .map(number);
                while let Some(offset) = numbers.next() {
                    let length = numbers.next().ok_or_else(malformed)?;
                    map.add(offset?, length?)?;
                }
            }
            _ => return Err(invalid("its sparse form is newer than 1.0")),
        }
        Ok(Some(map))
    }

    /// How many bytes of the archive its extents take.
    pub fn stored(&self) -> u64 {
        self.extents.iter().map(|extent| extent.end - extent.start).sum()
    }

    fn add(&mut self, offset: u64, length: u64) -> io::Result<()> {
        let in_order = self.extents.back().is_none_or(|last| last.end <= offset);
        let end = offset.checked_add(length).filter(|&end| in_order && end <= self.size);
        let end = end.ok_or_else(malformed)?;
        if length > 0 {
            self.extents.push_back(offset..end);
        }
        if self.extents.len() > MAX_EXTENTS {
            return Err(invalid(format!("it is a sparse file in over {MAX_EXTENTS} pieces")));
        }
        Ok(())
    }
}

/// A decimal number and its newline.
fn line(input: &mut impl Read) -> io::Result<u64> {
    let mut digits = Vec::new();
    let mut byte = [0];
    while digits.len() <= MAX_LINE {
        input.read_exact(&mut byte).map_err(cut_off)?;
        match byte {
            [b'\n'] => return number(&digits),
            [digit] => digits.push(digit),
        }
    }
    Err(malformed())
}

pub(crate) fn malformed() -> io::Error {
    invalid("its sparse map is malformed")
}

fn cut_off(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof { malformed() } else { error }
}
