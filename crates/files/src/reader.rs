//! Reads an untrusted tar stream in bounded memory.
//!
//! The `tar` crate decodes the header blocks. Its archive reader is not used, because it buffers
//! extension records of any length and splits them at newlines, which binary attributes contain.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use rustix::fs::Timespec;
use tar::{EntryType, Header};

use crate::entry::{Entry, Kind, XATTR_PREFIX, padding};
use crate::invalid;

/// For all the extension records of one entry together.
const MAX_EXTENSIONS: u64 = 1 << 20;

type Records = Vec<(Vec<u8>, Vec<u8>)>;

/// Yields entries, and reads as the content of the latest one.
pub struct Reader<R> {
    input: R,
    content: u64,
    padding: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, content: 0, padding: 0 }
    }

    /// The next entry. At the end it drains the input, so that a source that checks itself gets to do so.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::new();
        let mut budget = MAX_EXTENSIONS;
        while let Some(header) = self.next_header()? {
            let key: &[u8] = match header.entry_type() {
                EntryType::GNULongName => b"path",
                EntryType::GNULongLink => b"linkpath",
                EntryType::XHeader | EntryType::XGlobalHeader => b"",
                _ => {
                    let entry = decode(&header, &records)?;
                    self.begin(entry.size());
                    return Ok(Some(entry));
                }
            };
            let size = header.entry_size()?;
            budget = budget
                .checked_sub(size.max(1))
                .ok_or_else(|| invalid("a tar entry has over 1 MiB of names and attributes"))?;
            self.begin(size);
            let mut data = Vec::new();
            self.read_to_end(&mut data)?;
            match header.entry_type() {
                EntryType::XGlobalHeader => {}
                EntryType::XHeader => split_records(&data, &mut records)
                    .ok_or_else(|| invalid("a tar extension record is malformed"))?,
                _ => records
                    .push((key.to_vec(), data.into_iter().take_while(|&byte| byte != 0).collect())),
            }
        }
        io::copy(&mut self.input, &mut io::sink())?;
        Ok(None)
    }

    fn begin(&mut self, size: u64) {
        (self.content, self.padding) = (size, padding(size));
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        // Some image builders stop right after the last file's content, with no padding or end mark.
        io::copy(&mut (&mut self.input).take(std::mem::take(&mut self.padding)), &mut io::sink())?;
        let mut header = Header::new_old();
        let filled =
            io::copy(&mut (&mut self.input).take(512), &mut &mut header.as_mut_bytes()[..])?;
        if filled == 0 || header.as_bytes().iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let mut expected = header.clone();
        expected.set_cksum();
        if filled < 512 || header.cksum().ok() != expected.cksum().ok() {
            return Err(invalid("this is not a tar archive, or it is damaged"));
        }
        Ok(Some(header))
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.content == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let count = (&mut self.input).take(self.content).read(buffer)?;
        if count == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the tar archive is cut off"));
        }
        self.content -= count as u64;
        Ok(count)
    }
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
fn split_records(mut data: &[u8], records: &mut Records) -> Option<()> {
    while !data.is_empty() {
        let space = data.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = data.split_at_checked(number(&data[..space]).ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
        data = rest;
    }
    Some(())
}

fn number<T: FromStr>(text: &[u8]) -> io::Result<T> {
    str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .ok_or_else(|| invalid("a tar extension record holds a bad number"))
}

fn time(text: &[u8]) -> io::Result<Timespec> {
    let mut parts = text.splitn(2, |&byte| byte == b'.');
    let tv_sec = number(parts.next().unwrap_or_default())?;
    let nanos: Vec<u8> =
        parts.next().unwrap_or_default().iter().copied().chain([b'0'; 9]).take(9).collect();
    Ok(Timespec { tv_sec, tv_nsec: number::<u32>(&nanos)?.into() })
}

fn decode(header: &Header, records: &Records) -> io::Result<Entry> {
    let record = |key: &str| {
        records
            .iter()
            .rev()
            .find(|(name, _)| name == key.as_bytes())
            .map(|(_, value)| value.as_slice())
    };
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

    let path = as_path(record("path").unwrap_or(&header.path_bytes()));
    let link = as_path(record("linkpath").unwrap_or(&header.link_name_bytes().unwrap_or_default()));
    let device = |number: io::Result<Option<u32>>| number.ok().flatten().unwrap_or(0);
    let (major, minor) = (|| device(header.device_major()), || device(header.device_minor()));
    if header.entry_type() == EntryType::GNUSparse
        || records.iter().any(|(key, _)| key.starts_with(b"GNU.sparse."))
    {
        return Err(invalid(format!(
            "{path:?} is stored as a sparse file; make the archive without --sparse"
        )));
    }
    let kind = match header.entry_type() {
        EntryType::Regular if path.as_os_str().as_bytes().ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous => Kind::File {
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
        xattrs: records
            .iter()
            .filter_map(|(key, value)| {
                Some((OsStr::from_bytes(key.strip_prefix(XATTR_PREFIX)?).to_owned(), value.clone()))
            })
            .collect(),
    })
}
