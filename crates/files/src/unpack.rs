//! Unpacks a hostile tar stream under a destination, and nowhere else.
//!
//! Every path is opened from the destination's descriptor with symbolic links forbidden, so neither
//! the archive nor what an earlier one left behind can redirect a write.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Timespec};
use rustix::io::Errno;

use crate::entry::{Entry, Kind};
use crate::error::{invalid, with_path};
use crate::node;
use crate::pack::top_name;
use crate::reader::Reader;
use crate::replacement::Replacement;
use crate::temporary::TemporaryName;

const PATH_MAX: usize = 4096;
const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Unpacks `input` as `cp -R SOURCE DESTINATION` would place it: inside `destination` if that is a
/// folder, and else as `destination`.
///
/// `source` is the path that was given to [`pack`](crate::pack), and the stream may hold nothing else.
/// Without it, any archive is unpacked into the folder `destination`. Files belong to the caller,
/// set-ID bits are dropped, and device nodes are refused. Each file is replaced whole or not at all.
pub fn unpack(input: impl Read, source: Option<&Path>, destination: &Path) -> io::Result<()> {
    let mut reader = Reader::new(BufReader::with_capacity(node::BUFFER_SIZE, input));
    // A source that does not exist should leave no trace, so wait for its first entry.
    let mut next = reader.next_entry()?;
    let mut target =
        Target::open(source.and_then(top_name), destination).map_err(with_path(destination))?;
    while let Some(entry) = next {
        // Packing makes none, and each of its pieces could take a block of the disk for a few bytes.
        if source.is_some() && reader.is_sparse() {
            return Err(with_path(&entry.path)(invalid("it is sparse, which was not asked for")));
        }
        target.write(&entry, &mut reader).map_err(with_path(&entry.path))?;
        next = reader.next_entry()?;
    }
    target.close_folders(None)
}

struct Target<'a> {
    root: OwnedFd,
    /// The only top name that the stream may use, and the name it gets under `root`.
    rename: Option<(&'a OsStr, &'a OsStr)>,
    /// The name under `root` that the caller gave, unless the destination is `root` itself.
    destination_file: Option<&'a Path>,
    /// New folders that are still being filled, outermost first. They get their mode and time afterwards.
    open_folders: Vec<OpenFolder>,
    buffer: Vec<u8>,
}

struct OpenFolder {
    path: PathBuf,
    mode: Mode,
    mtime: Timespec,
}

impl<'a> Target<'a> {
    fn open(top: Option<&'a OsStr>, destination: &'a Path) -> io::Result<Self> {
        // An earlier copy from a guest may have planted it.
        if destination.is_symlink() {
            return Err(invalid(
                "it is a symbolic link; remove it, or add a trailing / to copy into the folder \
                 it points to",
            ));
        }
        let names_folder =
            destination.is_dir() || destination.as_os_str().as_encoded_bytes().ends_with(b"/");
        let (root, destination_file) = match (destination.parent(), destination.file_name()) {
            (Some(parent), Some(name)) if top.is_some() && !names_folder => (parent, Some(name)),
            _ => (destination, None),
        };
        let rename = top.map(|top| (top, destination_file.unwrap_or(top)));
        std::fs::create_dir_all(root)?;
        let root = fs::openat(CWD, Path::new(".").join(root), FOLDER, Mode::empty())?;
        Ok(Self {
            root,
            rename,
            destination_file: destination_file.map(Path::new),
            open_folders: Vec::new(),
            buffer: vec![0; node::BUFFER_SIZE],
        })
    }

    /// Where an archive's path goes, relative to the root.
    fn place(&self, path: &Path) -> io::Result<PathBuf> {
        if path.components().any(|component| component == Component::ParentDir)
            || path.as_os_str().len() > PATH_MAX
        {
            return Err(invalid("it leads outside the destination, or is too long"));
        }
        let mut names = path
            .components()
            .filter(|component| matches!(component, Component::Normal(_)))
            .map(Component::as_os_str);
        let mut placed = PathBuf::new();
        if let Some((top, new_name)) = self.rename {
            if names.next() != Some(top) {
                return Err(invalid("it is not part of what was asked for"));
            }
            placed.push(new_name);
        }
        placed.extend(names);
        Ok(placed)
    }

    fn open_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let open = |path: &Path| {
            fs::openat2(
                &self.root,
                Path::new(".").join(path),
                FOLDER,
                Mode::empty(),
                ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
            )
        };
        let mut result = open(path);
        if result.as_ref().is_err_and(|&error| error == Errno::NOENT) {
            // Archives need not list the folders above their files.
            let mut made = PathBuf::new();
            for name in path {
                match fs::mkdirat(open(&made)?, name, Mode::from_raw_mode(0o755)) {
                    Ok(()) | Err(Errno::EXIST) => made.push(name),
                    Err(error) => return Err(error.into()),
                }
            }
            result = open(path);
        }
        result.map_err(|error| {
            if error == Errno::LOOP {
                invalid("it leads through a symbolic link")
            } else {
                error.into()
            }
        })
    }

    fn open_parent<'p>(&self, path: &'p Path) -> io::Result<(OwnedFd, &'p Path)> {
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or_else(|| invalid("it would replace the destination"))?;
        Ok((self.open_folder(parent)?, Path::new(name)))
    }

    fn write(&mut self, entry: &Entry, content: &mut Reader<impl Read>) -> io::Result<()> {
        let path = self.place(&entry.path)?;
        match entry.kind {
            Kind::Folder if path.as_os_str().is_empty() => return Ok(()),
            Kind::CharDevice { .. } | Kind::BlockDevice { .. } => {
                return Err(invalid("device nodes are not copied"));
            }
            _ => {}
        }
        self.close_folders(Some(&path))?;
        let (parent, name) = self.open_parent(&path)?;
        let parent = parent.as_fd();
        let mode = permissions(entry);
        let existing = match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => None,
            status => Some(FileType::from_raw_mode(status?.st_mode)),
        };
        let is_the_destination = self.destination_file == Some(&path);
        match (&entry.kind, existing) {
            (Kind::Folder, Some(FileType::Directory)) => Ok(()),
            (Kind::Folder, None) => {
                node::create(parent, name, &entry.kind, content, &mut self.buffer)?;
                self.open_folders.push(OpenFolder { path: path.clone(), mode, mtime: entry.mtime });
                Ok(())
            }
            (
                Kind::File { .. },
                Some(FileType::Fifo | FileType::CharacterDevice | FileType::BlockDevice),
            ) if is_the_destination => write_to_special_file(parent, name, content),
            (Kind::Folder, Some(_)) => Err(another_type()),
            (_, Some(other)) if !(other.is_file() || other.is_symlink() || other.is_fifo()) => {
                Err(another_type())
            }
            (Kind::File { .. }, _) => {
                let replacement = Replacement::begin(parent, name, Mode::RUSR | Mode::WUSR)?;
                node::fill(replacement.file(), content, &mut self.buffer)?;
                fs::fchmod(replacement.file(), mode)?;
                fs::futimens(replacement.file(), &node::timestamps(entry.mtime))?;
                replacement.commit().map(drop)
            }
            (_, None) => self.create_link_or_fifo(parent, name, entry, content),
            (_, Some(_)) => {
                let temporary = TemporaryName::new(parent)?;
                self.create_link_or_fifo(parent, temporary.name(), entry, content)?;
                Ok(temporary.rename_to(name)?)
            }
        }
    }

    fn create_link_or_fifo(
        &mut self,
        parent: BorrowedFd,
        name: &Path,
        entry: &Entry,
        content: &mut Reader<impl Read>,
    ) -> io::Result<()> {
        if let Kind::HardLink(target) = &entry.kind {
            let target = self.place(target)?;
            let (folder, target) = self.open_parent(&target)?;
            return Ok(fs::linkat(folder, target, parent, name, AtFlags::empty())?);
        }
        node::create(parent, name, &entry.kind, content, &mut self.buffer)?;
        if entry.kind == Kind::Fifo {
            let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            fs::fchmod(fs::openat(parent, name, flags, Mode::empty())?, permissions(entry))?;
        }
        node::set_time(parent, name, entry.mtime)
    }

    /// Finishes the open folders that do not contain `next`.
    fn close_folders(&mut self, next: Option<&Path>) -> io::Result<()> {
        let is_finished =
            |folder: &mut OpenFolder| next.is_none_or(|next| !next.starts_with(&folder.path));
        while let Some(OpenFolder { path, mode, mtime }) = self.open_folders.pop_if(is_finished) {
            let folder = self.open_folder(&path)?;
            fs::futimens(&folder, &node::timestamps(mtime))?;
            fs::fchmod(folder, mode)?;
        }
        Ok(())
    }
}

/// The entry's mode, without set-ID bits.
fn permissions(entry: &Entry) -> Mode {
    Mode::from_raw_mode(entry.mode & 0o1777)
}

fn another_type() -> io::Error {
    invalid("the destination has something of another type by that name; remove it first")
}

/// Writes to a device or a FIFO that the user named as the destination, such as `/dev/null`.
fn write_to_special_file(
    folder: BorrowedFd,
    name: &Path,
    content: &mut impl Read,
) -> io::Result<()> {
    // Waiting for a reader could take for ever, if it was a guest that put the FIFO there.
    let flags =
        OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match fs::openat(folder, name, flags, Mode::empty()) {
        Err(Errno::NXIO) => {
            return Err(invalid("the destination is a FIFO or a device that nothing reads"));
        }
        file => file?,
    };
    fs::fcntl_setfl(&file, OFlags::empty())?;
    io::copy(content, &mut File::from(file)).map(drop)
}
