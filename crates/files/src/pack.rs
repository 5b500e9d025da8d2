//! Turns a file tree into a tar stream.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Timespec, major, minor};

use crate::content::Content;
use crate::entry::{Entry, Kind};
use crate::error::with_path;
use crate::node;
use crate::writer::Writer;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Copy,
    Layer,
}

/// Packs `source` under its own name, or its content alone if it is spelled `FOLDER/.`. Links are kept, not followed.
pub fn pack(source: &Path, output: impl Write) -> io::Result<()> {
    write_tree(source, Path::new(top_name(source).unwrap_or(".".as_ref())), Purpose::Copy, output)
}

/// Packs the content of `root` as an image layer, extended attributes included.
pub fn pack_root(root: &Path, output: impl Write) -> io::Result<()> {
    write_tree(&root.join("."), Path::new("."), Purpose::Layer, output)
}

/// The name that [`pack`] gives to `source`, or none if it packs only the content.
pub(crate) fn top_name(source: &Path) -> Option<&OsStr> {
    source.file_name().filter(|_| !source.as_os_str().as_bytes().ends_with(b"/."))
}

/// Visits `top` and all below it, parents first and in name order, following no link.
pub fn walk(
    top: &Path,
    mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let mut step = || {
            let status = path.symlink_metadata()?;
            visit(&path, &status)?;
            if status.is_dir() {
                let first = pending.len();
                for child in fs::read_dir(&path)? {
                    pending.push(child?.path());
                }
                pending[first..].sort_unstable_by(|a, b| b.as_os_str().cmp(a.as_os_str()));
            }
            io::Result::Ok(())
        };
        step().map_err(with_path(&path))?;
    }
    Ok(())
}

fn write_tree(source: &Path, top: &Path, purpose: Purpose, output: impl Write) -> io::Result<()> {
    let mut writer = Writer::new(BufWriter::with_capacity(node::BUFFER_SIZE, output));
    let mut first_names: HashMap<(u64, u64), PathBuf> = HashMap::new();
    walk(source, |path, status| {
        let relative = path.strip_prefix(source).map_err(io::Error::other)?;
        let name: PathBuf = top.iter().chain(relative).collect();
        let inode = (status.dev(), status.ino());
        let major = major(status.rdev());
        let minor = minor(status.rdev());
        let kind = match FileType::from_raw_mode(status.mode()) {
            FileType::Directory => Kind::Folder,
            FileType::Socket | FileType::Unknown => return Ok(()),
            _ if first_names.contains_key(&inode) => Kind::HardLink(first_names[&inode].clone()),
            FileType::RegularFile => Kind::File { size: status.len() },
            FileType::Symlink => Kind::Symlink(path.read_link()?),
            FileType::Fifo => Kind::Fifo,
            FileType::CharacterDevice => Kind::CharDevice { major, minor },
            FileType::BlockDevice => Kind::BlockDevice { major, minor },
        };
        if status.nlink() > 1 && !status.is_dir() {
            first_names.entry(inode).or_insert_with(|| name.clone());
        }
        let mtime = Timespec { tv_sec: status.mtime(), tv_nsec: 0 };
        let mut entry = Entry {
            uid: status.uid(),
            gid: status.gid(),
            mtime,
            ..Entry::new(name, kind, status.mode() & 0o7777)
        };
        if purpose == Purpose::Layer {
            entry.xattrs = node::read_xattrs(path)?;
        }
        match (&mut entry.kind, purpose) {
            (Kind::File { size }, Purpose::Copy) => {
                let content = Content::open(path)?;
                *size = content.size;
                writer.append(&entry, content.bytes)
            }
            // A root file system is at rest, and has empty lock files that only root may open.
            (Kind::File { size: 1.. }, Purpose::Layer) => writer.append(&entry, File::open(path)?),
            _ => writer.append(&entry, io::empty()),
        }
    })?;
    writer.finish().map(drop)
}
