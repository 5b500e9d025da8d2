//! Reports the changes under a folder, from inotify.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ramet_protocol::files::{Change, Reply};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::client::Client;
use super::entry::Describer;

const CHANGES: [(ReadFlags, Change); 6] = [
    (ReadFlags::CREATE, Change::Created),
    (ReadFlags::MOVED_TO, Change::Created),
    (ReadFlags::MODIFY, Change::Written),
    (ReadFlags::DELETE, Change::Removed),
    (ReadFlags::MOVED_FROM, Change::Renamed),
    (ReadFlags::ATTRIB, Change::Attributes),
];

pub struct Options {
    pub recursive: bool,
    /// Whether each change comes with a description of its file.
    pub entries: bool,
}

/// A new folder may have been filled before it was watched, so what it holds is reported as created.
#[derive(Clone, Copy, PartialEq)]
enum Age {
    Old,
    New,
}

struct Watch<'a> {
    client: &'a Client,
    root: &'a Path,
    recursive: bool,
    describer: Option<Describer>,
    inotify: &'a OwnedFd,
    folders: BTreeMap<i32, PathBuf>,
    /// The cookie of the latest rename by which a copy or an upload replaced a file.
    replacement: Option<u32>,
}

/// Goes on until the host closes the stream.
pub fn run(client: &Client, root: &Path, options: Options) -> io::Result<Reply> {
    let inotify = &inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let mut watch = Watch {
        client,
        root,
        recursive: options.recursive,
        describer: options.entries.then(Describer::new),
        inotify,
        folders: BTreeMap::new(),
        replacement: None,
    };
    watch.add(root, Age::Old)?;
    client.reply(Reply::Done)?;
    loop {
        let mut watched =
            [PollFd::new(&client.socket, PollFlags::IN), PollFd::new(inotify, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let asked = !watched[0].revents().is_empty();
        watch.drain()?;
        if asked {
            client.receive()?;
            client.reply(Reply::Done)?;
        }
    }
}

/// Whether `path` is the new content of a file, still on its way. Linux reports changes to a file that
/// has no name under `#` and its inode number.
fn is_draft(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    let inode = name.to_str().and_then(|name| name.strip_prefix('#')?.parse::<u64>().ok());
    ramet_files::is_temporary_name(name) || (inode.is_some() && path.symlink_metadata().is_err())
}

impl Watch<'_> {
    fn add(&mut self, folder: &Path, age: Age) -> io::Result<()> {
        let wanted = CHANGES.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits()));
        let flags = wanted.collect::<WatchFlags>() | WatchFlags::ONLYDIR;
        self.folders.insert(inotify::add_watch(self.inotify, folder, flags)?, folder.into());
        if !self.recursive {
            return Ok(());
        }
        for child in folder.read_dir()?.flatten() {
            if age == Age::New {
                self.report(&child.path(), Change::Created)?;
            }
            if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.add_if_there(&child.path(), age)?;
            }
        }
        Ok(())
    }

    fn add_if_there(&mut self, folder: &Path, age: Age) -> io::Result<()> {
        self.add(folder, age).or_else(|error| if folder.is_dir() { Err(error) } else { Ok(()) })
    }

    fn drain(&mut self) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(self.inotify, &mut buffer);
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Ok(()),
                event => event?,
            };
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(io::Error::other("changes came faster than they were read"));
            } else if flags.contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            }
            let Some((folder, name)) = self.folders.get(&event.wd()).zip(event.file_name()) else {
                continue;
            };
            let path = folder.join(OsStr::from_bytes(name.to_bytes()));
            if is_draft(&path) {
                if flags.contains(ReadFlags::MOVED_FROM) {
                    self.replacement = Some(event.cookie());
                }
                continue;
            }
            if flags.contains(ReadFlags::MOVED_TO) && self.replacement == Some(event.cookie()) {
                self.report(&path, Change::Written)?;
                continue;
            }
            for (_, what) in CHANGES.into_iter().filter(|(flag, _)| flags.contains(*flag)) {
                self.report(&path, what)?;
                match what {
                    _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
                    Change::Created => {
                        let age =
                            if flags.contains(ReadFlags::CREATE) { Age::New } else { Age::Old };
                        self.add_if_there(&path, age)?;
                    }
                    Change::Renamed => self.folders.retain(|_, folder| !folder.starts_with(&path)),
                    _ => {}
                }
            }
        }
    }

    fn report(&self, path: &Path, what: Change) -> io::Result<()> {
        let name = path.strip_prefix(self.root).unwrap_or(path).to_string_lossy().into();
        let entry = self.describer.as_ref().and_then(|describer| describer.describe(path).ok());
        self.client.reply(Reply::Change { name, what, entry })
    }
}
