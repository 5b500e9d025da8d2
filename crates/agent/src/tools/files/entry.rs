//! Describes files, with the metadata that is kept in their extended attributes.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ramet_protocol::files::Entry;
use ramet_protocol::wire;
use rustix::fs::XattrFlags;

use crate::account::{groups, table, users};

const PREFIX: &str = "user.e2b.";
/// ext4 keeps all of a file's attributes in one block.
const MAX_XATTRS_SIZE: usize = 4096;

pub struct Describer {
    users: String,
    groups: String,
}

impl Describer {
    pub fn new() -> Self {
        Self { users: table("/etc/passwd"), groups: table("/etc/group") }
    }

    pub fn describe(&self, path: &Path) -> io::Result<Entry> {
        let own = path.symlink_metadata().map_err(|error| match error.kind() {
            ErrorKind::NotADirectory => ErrorKind::NotFound.into(),
            _ => error,
        })?;
        let target = if own.is_symlink() { path.metadata().ok() } else { Some(own.clone()) };
        let link = own.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link()));
        Ok(Entry {
            path: path.to_string_lossy().into(),
            is_folder: target.as_ref().map(fs::Metadata::is_dir),
            link: link.transpose()?.map(|link| link.to_string_lossy().into()),
            size: own.size(),
            mode: target.as_ref().unwrap_or(&own).mode() & 0o7777,
            owner: self.user_name(own.uid()),
            group: self.group_name(own.gid()),
            modified: (own.mtime(), own.mtime_nsec().try_into().unwrap_or(0)),
            metadata: metadata(path),
        })
    }

    /// In order of name, each folder before what it holds. Links are not entered.
    pub fn list(&self, folder: &Path, depth: u32) -> io::Result<Vec<Entry>> {
        let children = |folder: &Path, level: u32| {
            let paths = folder.read_dir()?.map(|child| Ok((child?.path(), level)));
            let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
            paths.sort_unstable_by(|a, b| b.cmp(a));
            io::Result::Ok(paths)
        };
        let mut pending = children(folder, 1)?;
        let mut entries = Vec::new();
        let mut encoded = Vec::new();
        while let Some((path, level)) = pending.pop() {
            // Files come and go while they are listed.
            let Ok(entry) = self.describe(&path) else { continue };
            if level < depth && entry.is_folder == Some(true) && entry.link.is_none() {
                pending.extend(children(&path, level + 1).unwrap_or_default());
            }
            wire::encode(&entry, &mut encoded);
            if encoded.len() > wire::MAX_MESSAGE {
                let why = "the list is over 4 MiB; ask for less depth, or a folder further down";
                return Err(io::Error::new(ErrorKind::InvalidInput, why));
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    fn user_name(&self, uid: u32) -> String {
        let uid = uid.to_string();
        users(&self.users).find(|user| user.uid == uid).map_or(uid, |user| user.name.into())
    }

    fn group_name(&self, gid: u32) -> String {
        let gid = gid.to_string();
        groups(&self.groups).find(|group| group.gid == gid).map_or(gid, |group| group.name.into())
    }
}

fn metadata(path: &Path) -> BTreeMap<String, String> {
    let mut names = [0; MAX_XATTRS_SIZE];
    let length = rustix::fs::listxattr(path, &mut names[..]).unwrap_or(0);
    let read = |name: &str| {
        let key = name.strip_prefix(PREFIX)?;
        let mut value = [0; MAX_XATTRS_SIZE];
        let length = rustix::fs::getxattr(path, name, &mut value[..]).ok()?;
        Some((key.into(), String::from_utf8_lossy(&value[..length]).into()))
    };
    String::from_utf8_lossy(&names[..length]).split('\0').filter_map(read).collect()
}

pub fn replace_metadata(path: &Path, new: &BTreeMap<String, String>) -> io::Result<()> {
    for key in metadata(path).keys() {
        rustix::fs::removexattr(path, format!("{PREFIX}{key}"))?;
    }
    for (key, value) in new {
        rustix::fs::setxattr(path, format!("{PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())
            .map_err(|why| {
                io::Error::new(ErrorKind::InvalidInput, format!("metadata {key:?}: {why}"))
            })?;
    }
    Ok(())
}
