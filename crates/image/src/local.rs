//! A folder or tar archive on this machine, whose members are read in place.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ramet_files::normalize;
use ring::digest::{Context, SHA256};

use crate::compression::{Stream, decompress};
use crate::digest::Digest;

const IMAGE_FILES: [&str; 5] =
    ["blobs", "index.json", "oci-layout", "manifest.json", "repositories"];

pub(crate) enum LocalImage {
    Folder(PathBuf),
    Archive { path: PathBuf, compressed: bool, members: Members },
}

type Members = HashMap<PathBuf, Extent>;

/// Where a member's content is in the uncompressed archive.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    offset: u64,
    size: u64,
}

impl LocalImage {
    pub fn open(path: &Path) -> io::Result<Self> {
        if path.metadata()?.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        let (plain, compressed) = decompress(File::open(path)?)?;
        let members = if compressed {
            index(tar::Archive::new(plain).entries()?)
        } else {
            index(tar::Archive::new(File::open(path)?).entries_with_seek()?)
        };
        // The parser's message would quote raw bytes.
        let members = members.map_err(|_| {
            io::Error::other("it is not a tar archive (plain, gzip or zstd), or it is damaged")
        })?;
        Ok(Self::Archive { path: path.to_owned(), compressed, members })
    }

    pub fn size_of(&self, name: &str) -> Option<u64> {
        match self {
            Self::Folder(folder) => {
                folder.join(normalize(name.as_ref())).metadata().ok().map(|status| status.len())
            }
            Self::Archive { members, .. } => {
                members.get(&normalize(name.as_ref())).map(|extent| extent.size)
            }
        }
    }

    pub fn member(&self, name: &str) -> io::Result<Stream<'static>> {
        let missing = || {
            io::Error::new(io::ErrorKind::NotFound, format!("the image lacks its file {name:?}"))
        };
        let name = normalize(name.as_ref());
        match self {
            Self::Folder(folder) if folder.join(&name).is_file() => {
                Ok(Box::new(File::open(folder.join(name))?))
            }
            Self::Folder(_) => Err(missing()),
            Self::Archive { path, compressed, members } => {
                let &Extent { offset, size } = members.get(&name).ok_or_else(missing)?;
                let mut file = File::open(path)?;
                if !compressed {
                    file.seek(SeekFrom::Start(offset))?;
                    return Ok(Box::new(file.take(size)));
                }
                let (mut plain, _) = decompress(file)?;
                io::copy(&mut plain.by_ref().take(offset), &mut io::sink())?;
                Ok(Box::new(plain.take(size)))
            }
        }
    }

    /// The whole of it as one layer.
    pub fn as_layer(&self) -> io::Result<Stream<'static>> {
        match self {
            Self::Archive { path, .. } => Ok(Box::new(File::open(path)?)),
            Self::Folder(folder) => {
                let (output, input) = io::pipe()?;
                let folder = folder.clone();
                let packer = std::thread::spawn(move || ramet_files::pack_root(&folder, input));
                Ok(Box::new(output.chain(PackerResult(Some(packer)))))
            }
        }
    }

    /// A digest that changes whenever the content does, and the size. It reads no content, since
    /// it is taken at every run: the kernel moves a file's change time at each write.
    pub fn fingerprint(&self) -> io::Result<(Digest, u64)> {
        let mut context = Context::new(&SHA256);
        let mut size = 0;
        let mut add = |path: &Path, status: &Metadata| {
            context.update(&fingerprint_bytes(path, status));
            size += status.len() + 512;
            Ok(())
        };
        match self {
            Self::Folder(folder) => ramet_files::walk(&folder.canonicalize()?, add)?,
            Self::Archive { path, .. } => add(Path::new(""), &path.metadata()?)?,
        }
        Ok((Digest::finish(context), size))
    }
}

/// The digest names what is cached, so these bytes must be the same in every build.
fn fingerprint_bytes(path: &Path, status: &Metadata) -> Vec<u8> {
    [
        path.as_os_str().as_bytes(),
        b"\0",
        &status.dev().to_le_bytes(),
        &status.ino().to_le_bytes(),
        &status.len().to_le_bytes(),
        &status.ctime().to_le_bytes(),
        &status.ctime_nsec().to_le_bytes(),
    ]
    .concat()
}

/// Ends a stream with the result of the thread that wrote it.
struct PackerResult(Option<std::thread::JoinHandle<io::Result<()>>>);

impl Read for PackerResult {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        if let Some(packer) = self.0.take() {
            packer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(0)
    }
}

/// Lists an image archive. It stops at the first sign of a root file system, which needs no list.
fn index<R: Read>(entries: tar::Entries<R>) -> io::Result<Members> {
    let mut members = Members::new();
    let mut links = Vec::new();
    for entry in entries {
        let entry = entry?;
        let name = normalize(&entry.path()?);
        let top = name.iter().next().unwrap_or_default().to_string_lossy();
        let is_hex_id =
            top.get(..64).is_some_and(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let belongs_in_an_image = top.is_empty() || is_hex_id || IMAGE_FILES.contains(&&*top);
        if !belongs_in_an_image && !members.contains_key(Path::new("oci-layout")) {
            break;
        }
        // `docker save` stores a repeated layer as a link.
        match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                links.push((normalize(&name.with_file_name(&*target)), name))
            }
            Some(target) => links.push((normalize(&target), name)),
            None => {
                members
                    .insert(name, Extent { offset: entry.raw_file_position(), size: entry.size() });
            }
        }
    }
    for (target, name) in links {
        if let Some(&extent) = members.get(&target) {
            members.insert(name, extent);
        }
    }
    Ok(members)
}
