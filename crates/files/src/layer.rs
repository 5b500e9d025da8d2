//! Applies an OCI layer to a root folder. It needs root, and a tree that nothing else is changing.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, Timespec, XattrFlags, lremovexattr, lsetxattr};
use rustix::io::Errno;

use crate::entry::{Entry, Kind};
use crate::error::{invalid, with_path};
use crate::node;
use crate::reader::Reader;
use crate::written::WrittenPaths;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &str = ".wh..wh..opq";
const MAX_SYMLINKS: usize = 255;
/// A journal pins the blocks that it has yet to commit, and a small machine has room for only so many.
const ENTRIES_PER_COMMIT: u64 = 4096;

/// Applies the uncompressed layer `input` on top of `root`. Links resolve as if `root` were `/`.
pub fn apply_layer(input: impl Read, root: &Path) -> io::Result<()> {
    let mut reader = Reader::new(BufReader::with_capacity(node::BUFFER_SIZE, input));
    let mut layer = Layer {
        root,
        written: WrittenPaths::default(),
        parent: None,
        buffer: vec![0; node::BUFFER_SIZE],
    };
    for count in 1u64.. {
        let Some(entry) = reader.next_entry()? else { break };
        layer.apply(&entry, &mut reader).map_err(with_path(&entry.path))?;
        if count.is_multiple_of(ENTRIES_PER_COMMIT) {
            File::open(root)?.sync_all()?;
        }
    }
    layer.leave_parent()
}

struct Layer<'a> {
    root: &'a Path,
    /// Whiteouts hide only what lower layers made.
    written: WrittenPaths,
    parent: Option<Parent>,
    buffer: Vec<u8>,
}

/// The folder of the latest entry. Neighbours share it, which saves resolving it and putting its time back.
struct Parent {
    archive_path: PathBuf,
    resolved: PathBuf,
    /// None while it is not a folder.
    mtime: Option<Timespec>,
}

/// What to do about a parent folder that does not exist. A whiteout must not bring it into being.
#[derive(PartialEq)]
enum IfMissing {
    Create,
    Leave,
}

impl Layer<'_> {
    fn apply(&mut self, entry: &Entry, content: &mut Reader<impl Read>) -> io::Result<()> {
        let archive_path = normalize(&entry.path);
        let (Some(parent), Some(name)) = (archive_path.parent(), archive_path.file_name()) else {
            if entry.kind != Kind::Folder {
                return Err(invalid("the root must be a folder"));
            }
            self.leave_parent()?;
            remove_xattrs(self.root)?;
            return set_metadata(self.root, entry);
        };
        let hidden = name.as_bytes().strip_prefix(WHITEOUT);
        let if_missing = if hidden.is_some() { IfMissing::Leave } else { IfMissing::Create };
        let parent = self.enter_parent(parent, if_missing)?;
        match hidden {
            Some(_) if name == OPAQUE => return ignore_missing(self.hide_children(&parent)),
            Some(b"" | b"." | b"..") => return Err(invalid("this whiteout names no file")),
            Some(hidden) => {
                return ignore_missing(self.hide(&parent.join(OsStr::from_bytes(hidden))));
            }
            None => {}
        }

        let path = parent.join(name);
        let mut merged = false;
        match self.create(&path, entry, content) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                merged = entry.kind == Kind::Folder && path.symlink_metadata()?.is_dir();
                if merged {
                    remove_xattrs(&path)?;
                } else {
                    remove(&path)?;
                    self.create(&path, entry, content)?;
                }
            }
            result => result?,
        }
        if !matches!(entry.kind, Kind::HardLink(_)) {
            set_metadata(&path, entry)?;
        }
        if entry.kind == Kind::Folder && !merged {
            self.written.add_new_folder(&path);
        } else {
            self.written.add(&path);
        }
        Ok(())
    }

    fn create(
        &mut self,
        path: &Path,
        entry: &Entry,
        content: &mut Reader<impl Read>,
    ) -> io::Result<()> {
        let Kind::HardLink(target) = &entry.kind else {
            return node::create(CWD, path, &entry.kind, content, &mut self.buffer);
        };
        let target = normalize(target);
        let (parent, name) = target
            .parent()
            .zip(target.file_name())
            .ok_or_else(|| invalid("it is a hard link to the root"))?;
        fs::hard_link(resolve(self.root, parent)?.join(name), path)
    }

    fn enter_parent(&mut self, archive_path: &Path, if_missing: IfMissing) -> io::Result<PathBuf> {
        if let Some(parent) = &self.parent
            && parent.archive_path == archive_path
            && parent.mtime.is_some()
        {
            return Ok(parent.resolved.clone());
        }
        self.leave_parent()?;
        let resolved = resolve(self.root, archive_path)?;
        if if_missing == IfMissing::Create && !resolved.is_dir() {
            let missing = resolved.ancestors().take_while(|folder| !folder.exists()).last();
            DirBuilder::new().recursive(true).mode(0o755).create(&resolved)?;
            if let Some(top) = missing {
                self.written.add_new_folder(top);
            }
        }
        let mtime = resolved
            .metadata()
            .ok()
            .filter(fs::Metadata::is_dir)
            .map(|status| Timespec { tv_sec: status.mtime(), tv_nsec: status.mtime_nsec() });
        self.parent = Some(Parent {
            archive_path: archive_path.to_owned(),
            resolved: resolved.clone(),
            mtime,
        });
        Ok(resolved)
    }

    fn leave_parent(&mut self) -> io::Result<()> {
        match self.parent.take() {
            Some(Parent { resolved, mtime: Some(mtime), .. }) => {
                node::set_time(CWD, &resolved, mtime)
            }
            _ => Ok(()),
        }
    }

    fn hide(&self, path: &Path) -> io::Result<()> {
        if !self.written.contains(path) {
            remove(path)
        } else if path.symlink_metadata()?.is_dir() {
            self.hide_children(path)
        } else {
            Ok(())
        }
    }

    fn hide_children(&self, folder: &Path) -> io::Result<()> {
        let children: Vec<PathBuf> =
            fs::read_dir(folder)?.map(|child| Ok(child?.path())).collect::<io::Result<_>>()?;
        children.iter().try_for_each(|child| self.hide(child))
    }
}

fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(())
        }
        other => other,
    }
}

fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// A folder that a layer lists again gets that layer's attributes, and no others.
fn remove_xattrs(path: &Path) -> io::Result<()> {
    for name in node::xattr_names(path)? {
        lremovexattr(path, name)?;
    }
    Ok(())
}

/// The owner goes first, because changing it clears set-ID bits and capabilities.
fn set_metadata(path: &Path, entry: &Entry) -> io::Result<()> {
    lchown(path, Some(entry.uid), Some(entry.gid))?;
    if !matches!(entry.kind, Kind::Symlink(_)) {
        fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
    }
    for (name, value) in entry.xattrs.iter().filter(|(name, _)| node::is_portable(name)) {
        match lsetxattr(path, name, value, XattrFlags::empty()) {
            // Images built on other systems carry attributes in namespaces that Linux lacks.
            Err(Errno::NOTSUP) => {}
            result => result?,
        }
    }
    node::set_time(CWD, path, entry.mtime)
}

/// Makes an archive's path relative and unable to climb, by its spelling alone.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal
}

/// Follows the links in `path` as if `root` were `/`. Unlike the kernel's resolution, it goes on past what is missing.
fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let mut pending: Vec<OsString> = path.iter().rev().map(ToOwned::to_owned).collect();
    let mut resolved = root.to_owned();
    let mut links = 0;
    while let Some(name) = pending.pop() {
        match name.as_bytes() {
            b"/" => root.clone_into(&mut resolved),
            b".." if resolved != root => drop(resolved.pop()),
            b"." | b".." => {}
            _ => {
                resolved.push(name);
                if let Ok(target) = resolved.read_link() {
                    links += 1;
                    if links > MAX_SYMLINKS {
                        return Err(Errno::LOOP.into());
                    }
                    resolved.pop();
                    pending.extend(target.iter().rev().map(ToOwned::to_owned));
                }
            }
        }
    }
    Ok(resolved)
}
