//! Moves the content of one regular file to the host, or from it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ramet_files::{Method, Replacement};
use ramet_protocol::files::{Reply, Request};
use rustix::fs::Mode;

use super::client::Client;
use super::entry;

const READ_SIZE: usize = 256 << 10;

/// Reads until the content ends, whatever size the file claims.
pub fn download(client: &Client, path: &Path) -> io::Result<()> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    require_regular(file.metadata()?)?;
    loop {
        let mut bytes = Vec::with_capacity(READ_SIZE);
        if (&file).take(READ_SIZE as u64).read_to_end(&mut bytes)? == 0 {
            return Ok(());
        }
        client.reply(Reply::Data(bytes))?;
    }
}

/// Writes the file whole or not at all, with the effect that writing in place would have: links are
/// followed, and a file that exists keeps its mode, owner, attributes and other names.
pub fn upload(client: &Client, path: &Path, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    client.make_parents(path)?;
    let old = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        status => Some(require_regular(status?)?),
    };
    let path = follow_links(path);
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(ErrorKind::IsADirectory.into());
    };
    let folder = File::open(folder)?;
    let mode = Mode::from_raw_mode(if old.is_some() { 0o600 } else { 0o666 });
    let mut replacement = Replacement::begin(folder.as_fd(), name.as_ref(), mode)?;
    if old.as_ref().is_some_and(|old| old.nlink() > 1) {
        replacement.keep_inode();
    }

    let mut draft = replacement.file();
    let draft_path = PathBuf::from(format!("/proc/self/fd/{}", draft.as_raw_fd()));
    match &old {
        Some(old) => take_over_attributes(draft, &path, old)?,
        None => fchown(draft, Some(client.uid), Some(client.gid))?,
    }
    entry::replace_metadata(&draft_path, metadata)?;
    loop {
        match client.receive()? {
            Request::Data(bytes) => draft.write_all(&bytes)?,
            Request::Done => break,
            _ => return Err(ErrorKind::InvalidInput.into()),
        }
    }
    match replacement.commit()? {
        Method::Rename => {
            // Programs that watch the folder have seen no write under this name yet.
            if let Ok(file) = File::options().write(true).open(&path) {
                _ = file.set_modified(SystemTime::now());
            }
            Ok(())
        }
        Method::Overwrite => entry::replace_metadata(&path, metadata),
    }
}

/// A pipe or a device might never open, or never end.
fn require_regular(status: Metadata) -> io::Result<Metadata> {
    match status.file_type() {
        kind if kind.is_file() => Ok(status),
        kind if kind.is_dir() => Err(ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
    }
}

/// Unlike `canonicalize`, this also finds where a dangling link leads.
fn follow_links(path: &Path) -> PathBuf {
    /// Linux's own limit, which the caller's `stat` has already applied.
    const MAX_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = path.read_link() else { break };
        path.pop();
        path.push(target);
    }
    path
}

/// The owner goes first, because changing it clears set-ID bits.
fn take_over_attributes(draft: &File, old_path: &Path, old: &Metadata) -> io::Result<()> {
    fchown(draft, Some(old.uid()), Some(old.gid()))?;
    draft.set_permissions(old.permissions())?;
    for (name, value) in ramet_files::read_xattrs(old_path)? {
        rustix::fs::fsetxattr(draft, name, &value, rustix::fs::XattrFlags::empty())?;
    }
    Ok(())
}
