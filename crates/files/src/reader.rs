//! Reads an untrusted tar stream in bounded memory.
//!
//! The `tar` crate decodes the header blocks. Its archive reader is not used, because it buffers
//! extension records of any length and splits them at newlines, which binary attributes contain.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::Timespec;
use tar::{EntryType, Header};

use crate::entry::{BLOCK, Entry, Kind, padding};
use crate::error::{invalid, with_path};
use crate::records::{PaxRecords, number};
use crate::sparse::{self, SparseMap};

/// For all the extension records of one entry together.
const MAX_EXTENSIONS: u64 = 1 << 20;

/// Yields entries, and reads as the content of the latest one.
pub struct Reader<R> {
    input: R,
    /// What is left of the content, from `position` on.
    content: SparseMap,
    position: u64,
    padding: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, content: SparseMap::default(), position: 0, padding: 0 }
    }

    /// The next entry. At the end it drains the input, so that a source that checks itself gets to do so.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut records = PaxRecords::default();
        let mut budget = MAX_EXTENSIONS;
        while let Some(header) = self.next_header()? {
            use EntryType::{GNULongLink, GNULongName, XGlobalHeader, XHeader};
            if !matches!(header.entry_type(), GNULongName | GNULongLink | XHeader | XGlobalHeader) {
                return self.begin_entry(&header, &records).map(Some);
            }
            let size = header.entry_size()?;
            budget = budget
                .checked_sub(size.max(1))
                .ok_or_else(|| invalid("a tar entry has over 1 MiB of names and attributes"))?;
            self.begin(size);
            let mut data = Vec::new();
            self.read_to_end(&mut data)?;
            match header.entry_type() {
                GNULongName => records.add_gnu_name("path", &data),
                GNULongLink => records.add_gnu_name("linkpath", &data),
                XHeader => records
                    .add_pax(&data)
                    .ok_or_else(|| invalid("a tar extension record is malformed"))?,
                _ => {}
            }
        }
        io::copy(&mut self.input, &mut io::sink())?;
        Ok(None)
    }

    /// Whether the rest of the content has holes.
    pub(crate) fn is_sparse(&self) -> bool {
        self.content.stored() < self.content.size - self.position
    }

    /// Passes over the hole that comes next, if one does, and returns where it ends.
    pub(crate) fn skip_hole(&mut self) -> Option<u64> {
        let end = self.hole_end();
        let is_at_hole = self.position < end;
        self.position = end;
        is_at_hole.then_some(end)
    }

    fn hole_end(&self) -> u64 {
        self.content.extents.front().map_or(self.content.size, |extent| extent.start)
    }

    fn begin_entry(&mut self, header: &Header, records: &PaxRecords) -> io::Result<Entry> {
        let mut entry = decode(header, records)?;
        self.begin(entry.size());
        if let Kind::File { size } = &mut entry.kind {
            self.read_map(header, records).map_err(with_path(&entry.path))?;
            *size = self.content.size;
        }
        Ok(entry)
    }

    fn begin(&mut self, size: u64) {
        self.content = SparseMap::dense(size);
        self.position = 0;
        self.padding = padding(size);
    }

    /// If the file that has just begun is sparse, what it stores is spread out by its map.
    fn read_map(&mut self, header: &Header, records: &PaxRecords) -> io::Result<()> {
        let mut stored = (&mut self.input).take(self.content.size);
        let map = if header.entry_type() == EntryType::GNUSparse {
            Some(SparseMap::of_gnu(
                header.as_gnu().ok_or_else(sparse::malformed)?,
                stored.get_mut(),
            )?)
        } else {
            SparseMap::of_pax(records, &mut stored)?
        };
        match map {
            Some(map) if map.stored() != stored.limit() => return Err(sparse::malformed()),
            Some(map) => self.content = map,
            None => {}
        }
        Ok(())
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        while let Some(extent) = self.content.extents.front() {
            self.position = extent.start;
            let length = extent.end - extent.start;
            io::copy(&mut self.by_ref().take(length), &mut io::sink())?;
        }
        self.position = self.content.size;
        // Some image builders stop right after the last file's content, with no padding or end mark.
        let padding = std::mem::take(&mut self.padding);
        io::copy(&mut self.input.by_ref().take(padding), &mut io::sink())?;
        let mut header = Header::new_old();
        let mut block = header.as_mut_bytes().as_mut_slice();
        let filled = io::copy(&mut self.input.by_ref().take(BLOCK), &mut block)?;
        if filled == 0 || header.as_bytes().iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let mut expected = header.clone();
        expected.set_cksum();
        if filled < BLOCK || header.cksum().ok() != expected.cksum().ok() {
            return Err(invalid("this is not a tar archive, or it is damaged"));
        }
        Ok(Some(header))
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let hole = self.hole_end() - self.position;
        let count = match self.content.extents.front_mut() {
            Some(extent) if hole == 0 && !buffer.is_empty() => {
                let count = (&mut self.input).take(extent.end - extent.start).read(buffer)?;
                if count == 0 {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the tar archive is cut off",
                    ));
                }
                extent.start += count as u64;
                count
            }
            _ => io::repeat(0).take(hole).read(buffer)?,
        };
        self.content.extents.pop_front_if(|extent| extent.is_empty());
        self.position += count as u64;
        Ok(count)
    }
}

fn time(text: &[u8]) -> io::Result<Timespec> {
    let mut parts = text.splitn(2, |&byte| byte == b'.');
    let tv_sec = number(parts.next().unwrap_or_default())?;
    let mut nanos = parts.next().unwrap_or_default().to_vec();
    nanos.resize(9, b'0');
    Ok(Timespec { tv_sec, tv_nsec: number::<u32>(&nanos)?.into() })
}

fn decode(header: &Header, records: &PaxRecords) -> io::Result<Entry> {
    let record = |key: &str| records.get(key);
    // Writers leave the fields that they have no use for empty.
    let field = |raw: &[u8], value: io::Result<u64>| {
        if raw.iter().all(|&byte| byte == 0) {
            Ok(0)
        } else {
            value.map_err(|_| invalid("a tar header holds a bad number"))
        }
    };
    let id = |key, value: io::Result<u64>| {
        u32::try_from(record(key).map_or(value, number)?)
            .ok()
            .filter(|&id| id != u32::MAX)
            .ok_or_else(|| invalid("a tar entry's owner is out of range"))
    };
    let as_path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
    let raw = header.as_old();

    let path =
        as_path(record("GNU.sparse.name").or(record("path")).unwrap_or(&header.path_bytes()));
    let link = as_path(record("linkpath").unwrap_or(&header.link_name_bytes().unwrap_or_default()));
    let device = |number: io::Result<Option<u32>>| number.ok().flatten().unwrap_or(0);
    let major = || device(header.device_major());
    let minor = || device(header.device_minor());
    let kind = match header.entry_type() {
        EntryType::Regular if path.as_os_str().as_bytes().ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Kind::File {
            size: record("size").map_or_else(|| field(&raw.size, header.entry_size()), number)?,
        },
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink => Kind::Symlink(link),
        EntryType::Link => Kind::HardLink(link),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char => Kind::CharDevice { major: major(), minor: minor() },
        EntryType::Block => Kind::BlockDevice { major: major(), minor: minor() },
        other => {
            return Err(invalid(format!(
                "{path:?} has the unknown tar type {:#04x}",
                other.as_byte()
            )));
        }
    };
    Ok(Entry {
        path,
        kind,
        mode: (field(&raw.mode, header.mode().map(u64::from))? & 0o7777) as u32,
        uid: id("uid", field(&raw.uid, header.uid()))?,
        gid: id("gid", field(&raw.gid, header.gid()))?,
        mtime: match record("mtime") {
            Some(text) => time(text)?,
            None => {
                Timespec { tv_sec: field(&raw.mtime, header.mtime())?.cast_signed(), tv_nsec: 0 }
            }
        },
        xattrs: records.xattrs(),
    })
}
