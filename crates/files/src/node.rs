//! Creates the file system object that an entry describes, never through a symbolic link at its name.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

use crate::entry::Kind;
use crate::error::invalid;
use crate::reader::Reader;

pub(crate) const BUFFER_SIZE: usize = 256 << 10;
/// Linux's limit on an attribute's value, and on the list of a file's attributes.
const XATTR_MAX: usize = 64 << 10;

/// Creates `name`, private to its owner, and fails if it exists. A file is filled.
pub(crate) fn create(
    folder: BorrowedFd,
    name: &Path,
    kind: &Kind,
    content: &mut Reader<impl Read>,
    buffer: &mut [u8],
) -> io::Result<()> {
    let private = Mode::RUSR | Mode::WUSR;
    let node =
        |kind, major, minor| fs::mknodat(folder, name, kind, private, fs::makedev(major, minor));
    match *kind {
        Kind::File { .. } => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            fill(&fs::openat(folder, name, flags, private)?.into(), content, buffer)?;
        }
        Kind::Folder => fs::mkdirat(folder, name, Mode::RWXU)?,
        Kind::Symlink(ref target) => fs::symlinkat(target, folder, name)?,
        Kind::Fifo => node(FileType::Fifo, 0, 0)?,
        Kind::CharDevice { major, minor } => node(FileType::CharacterDevice, major, minor)?,
        Kind::BlockDevice { major, minor } => node(FileType::BlockDevice, major, minor)?,
        Kind::HardLink(_) => return Err(invalid("a hard link needs its target resolved")),
    }
    Ok(())
}

/// Writes the content of the reader's latest entry to an empty file, keeping its holes.
pub(crate) fn fill(
    mut file: &File,
    content: &mut Reader<impl Read>,
    buffer: &mut [u8],
) -> io::Result<()> {
    loop {
        if let Some(end) = content.skip_hole() {
            file.set_len(end)?;
            file.seek(SeekFrom::Start(end))?;
        }
        match content.read(buffer)? {
            0 => return Ok(()),
            count => file.write_all(&buffer[..count])?,
        }
    }
}

pub(crate) fn timestamps(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

pub(crate) fn set_time(folder: BorrowedFd, name: &Path, time: Timespec) -> io::Result<()> {
    Ok(fs::utimensat(folder, name, &timestamps(time), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// The names of the extended attributes of `path` that belong in an image.
pub(crate) fn xattr_names(path: &Path) -> io::Result<Vec<OsString>> {
    let mut list = Vec::with_capacity(XATTR_MAX);
    match fs::llistxattr(path, spare_capacity(&mut list)) {
        Ok(_) | Err(Errno::NOTSUP) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(list
        .split(|&byte| byte == 0)
        .map(OsStr::from_bytes)
        .filter(|name| is_portable(name))
        .map(ToOwned::to_owned)
        .collect())
}

/// The names and values of the extended attributes of `path`, other than the machine's own labels.
pub fn read_xattrs(path: &Path) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    let read = |name| {
        let mut value = Vec::with_capacity(XATTR_MAX);
        fs::lgetxattr(path, &name, spare_capacity(&mut value))?;
        Ok((name, value))
    };
    xattr_names(path)?.into_iter().map(read).collect()
}

/// Labels and NFS lists describe the machine that built the image, not the image.
pub(crate) fn is_portable(xattr: &OsStr) -> bool {
    !xattr.is_empty() && xattr != "security.selinux" && xattr != "system.nfs4_acl"
}
