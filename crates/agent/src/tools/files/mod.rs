//! `files UID GID HOME`: answers file requests on the socket that is its stdin.

mod entry;
mod upload;
mod usage;
mod watch;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use ramet_protocol::files::{Answer, Cause, Failure, Reply, Request};
use ramet_protocol::wire;

use self::entry::Describer;
use crate::support::Context;

const READ_SIZE: usize = 256 << 10;

struct Files {
    socket: File,
    uid: u32,
    gid: u32,
    home: PathBuf,
}

pub fn serve() -> io::Result<()> {
    let mut words = std::env::args().skip(1);
    let mut word = || words.next().unwrap_or_default();
    let (uid, gid) = (word().parse(), word().parse());
    let files = Files {
        socket: io::stdin().as_fd().try_clone_to_owned()?.into(),
        uid: uid.map_err(io::Error::other)?,
        gid: gid.map_err(io::Error::other)?,
        home: word().into(),
    };
    while let Ok(request) = wire::receive(&files.socket) {
        match files.answer(request) {
            Ok(reply) => files.say(reply)?,
            Err(error) => return wire::send::<Answer>(&files.socket, &Err(failure(&error))),
        }
    }
    Ok(())
}

fn failure(error: &io::Error) -> Failure {
    use ErrorKind::*;
    let cause = match error.kind() {
        NotFound => Cause::NotFound,
        AlreadyExists => Cause::Exists,
        StorageFull | QuotaExceeded => Cause::NoSpace,
        InvalidInput | InvalidFilename | IsADirectory | NotADirectory | DirectoryNotEmpty
        | CrossesDevices | ReadOnlyFilesystem | PermissionDenied => Cause::Invalid,
        _ => Cause::Other,
    };
    Failure { cause, message: error.to_string() }
}

impl Files {
    fn say(&self, reply: Reply) -> io::Result<()> {
        wire::send::<Answer>(&self.socket, &Ok(reply))
    }

    fn answer(&self, request: Request) -> io::Result<Reply> {
        let on = |verb: &str, path: &str, act: &dyn Fn(&Path) -> io::Result<Reply>| {
            let path = self.resolve(path)?;
            act(&path).cannot(format_args!("{verb} {}", path.display()))
        };
        match request {
            Request::Stat { path } => on("find", &path, &stat),
            Request::List { path, depth } => {
                on("list", &path, &|path| Describer::new().list(path, depth).map(Reply::Entries))
            }
            Request::MakeFolder { path } => on("make", &path, &|path| {
                if !path.is_dir() && path.exists() {
                    return Err(ErrorKind::NotADirectory.into());
                }
                self.make_parents(path)?;
                self.make_folder(path).and_then(|()| stat(path))
            }),
            Request::Move { from, to } => on("move", &from, &|from| {
                let to = self.resolve(&to)?;
                from.symlink_metadata()?;
                self.make_parents(&to)?;
                fs::rename(from, &to).and_then(|()| stat(&to))
            }),
            Request::Remove { path } => on("remove", &path, &remove),
            Request::Read { path } => on("read", &path, &|path| self.read(path)),
            Request::Write { path, metadata } => {
                on("write", &path, &|path| self.write(path, &metadata))
            }
            Request::Watch { path, recursive, entries } => {
                on("watch", &path, &|path| watch::run(self, path, recursive, entries))
            }
            Request::Usage => usage::measure().map(Reply::Usage).cannot("measure the guest"),
            Request::Data(_) | Request::Done => Err(ErrorKind::InvalidInput.into()),
        }
    }

    fn resolve(&self, path: &str) -> io::Result<PathBuf> {
        let full = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => std::env::current_dir()?.join(path),
        };
        Ok(full.components().collect())
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)?;
        std::os::unix::fs::lchown(path, Some(self.uid), Some(self.gid))
    }

    fn make_parents(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|up| !up.exists()).collect();
        missing.into_iter().rev().try_for_each(|folder| match self.make_folder(folder) {
            // Another request has just made it.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            other => other,
        })
    }

    fn read(&self, path: &Path) -> io::Result<Reply> {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        require_regular(file.metadata()?)?;
        loop {
            let mut bytes = Vec::with_capacity(READ_SIZE);
            if (&file).take(READ_SIZE as u64).read_to_end(&mut bytes)? == 0 {
                return Ok(Reply::Done);
            }
            self.say(Reply::Data(bytes))?;
        }
    }

    fn write(&self, path: &Path, metadata: &BTreeMap<String, String>) -> io::Result<Reply> {
        self.make_parents(path)?;
        upload::receive(self, path, metadata)?;
        stat(path)
    }
}

fn stat(path: &Path) -> io::Result<Reply> {
    Describer::new().describe(path).map(Reply::Entry)
}

/// What is not there is as good as removed.
fn remove(path: &Path) -> io::Result<Reply> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(facts) if facts.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
    .map(|()| Reply::Done)
}

/// A pipe or a device might never open, or never end.
fn require_regular(status: fs::Metadata) -> io::Result<fs::Metadata> {
    match status.file_type() {
        kind if kind.is_file() => Ok(status),
        kind if kind.is_dir() => Err(ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
    }
}
