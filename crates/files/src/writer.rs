//! Writes entries as a POSIX tar stream, keeping names and link targets byte for byte.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{EntryType, Header};

use crate::entry::{Entry, Kind, XATTR_PREFIX, padding};
use crate::error::invalid;

pub struct Writer<W>(W);

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> Self {
        Self(output)
    }

    /// Appends `entry`. A file takes exactly its stated size from `content`.
    pub fn append(&mut self, entry: &Entry, content: impl Read) -> io::Result<()> {
        let kind = match entry.kind {
            Kind::File { .. } => EntryType::Regular,
            Kind::Folder => EntryType::Directory,
            Kind::Symlink(_) => EntryType::Symlink,
            Kind::HardLink(_) => EntryType::Link,
            Kind::Fifo => EntryType::Fifo,
            Kind::CharDevice { .. } => EntryType::Char,
            Kind::BlockDevice { .. } => EntryType::Block,
        };
        let (major, minor) = match entry.kind {
            Kind::CharDevice { major, minor } | Kind::BlockDevice { major, minor } => {
                (major, minor)
            }
            _ => (0, 0),
        };
        let mut header = Header::new_ustar();
        let mut records = Vec::new();
        set_name(&mut header.as_old_mut().name, b"path", &entry.path, &mut records);
        if let Kind::Symlink(link) | Kind::HardLink(link) = &entry.kind {
            set_name(&mut header.as_old_mut().linkname, b"linkpath", link, &mut records);
        }
        for (name, value) in &entry.xattrs {
            push_record(&[XATTR_PREFIX, name.as_bytes()].concat(), value, &mut records);
        }
        if !records.is_empty() {
            self.write(
                Header::new_ustar(),
                EntryType::XHeader,
                records.len() as u64,
                records.as_slice(),
            )?;
        }
        header.set_mode(entry.mode);
        header.set_uid(entry.uid.into());
        header.set_gid(entry.gid.into());
        header.set_mtime(entry.mtime.tv_sec.try_into().unwrap_or(0));
        header.set_device_major(major)?;
        header.set_device_minor(minor)?;
        self.write(header, kind, entry.size(), content)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.0.write_all(&[0; 1024])?;
        self.0.flush()?;
        Ok(self.0)
    }

    fn write(
        &mut self,
        mut header: Header,
        kind: EntryType,
        size: u64,
        content: impl Read,
    ) -> io::Result<()> {
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        self.0.write_all(header.as_bytes())?;
        // Given a file and a pipe, `copy` would flush the output and splice, however small the file.
        let content: &mut dyn Read = &mut content.take(size);
        if io::copy(content, &mut self.0)? < size {
            return Err(invalid("it is shorter than its stated size; was it changed meanwhile?"));
        }
        io::copy(&mut io::repeat(0).take(padding(size)), &mut self.0).map(drop)
    }
}

fn set_name(field: &mut [u8; 100], key: &[u8], name: &Path, records: &mut Vec<u8>) {
    let name = name.as_os_str().as_bytes();
    let fits = name.len().min(field.len());
    field[..fits].copy_from_slice(&name[..fits]);
    if fits < name.len() {
        push_record(key, name, records);
    }
}

fn push_record(key: &[u8], value: &[u8], records: &mut Vec<u8>) {
    // The length counts its own digits.
    let digits = |number: usize| number.ilog10() as usize + 1;
    let rest = key.len() + value.len() + 3;
    let length = rest + digits(rest + digits(rest));
    records.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
}
