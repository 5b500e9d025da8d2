//! The host's end of the `files` tool, and the user on whose behalf it asks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use ramet_protocol::files::{Answer, Cause, Failure, Reply, Request};
use ramet_protocol::wire;

pub struct Client {
    pub socket: File,
    /// The owner of what the tool makes.
    pub uid: u32,
    pub gid: u32,
    home: PathBuf,
}

impl Client {
    /// From the tool's arguments, and the socket that is its stdin.
    pub fn from_arguments() -> io::Result<Self> {
        let argument = |index| std::env::args().nth(index).unwrap_or_default();
        Ok(Self {
            socket: io::stdin().as_fd().try_clone_to_owned()?.into(),
            uid: argument(1).parse().map_err(io::Error::other)?,
            gid: argument(2).parse().map_err(io::Error::other)?,
            home: argument(3).into(),
        })
    }

    pub fn receive(&self) -> io::Result<Request> {
        wire::receive(&self.socket)
    }

    pub fn reply(&self, reply: Reply) -> io::Result<()> {
        wire::send::<Answer>(&self.socket, &Ok(reply))
    }

    pub fn reply_with_failure(&self, error: &io::Error) -> io::Result<()> {
        use ErrorKind::*;
        let cause = match error.kind() {
            NotFound => Cause::NotFound,
            AlreadyExists => Cause::Exists,
            StorageFull | QuotaExceeded => Cause::NoSpace,
            InvalidInput | InvalidFilename | IsADirectory | NotADirectory | DirectoryNotEmpty
            | CrossesDevices | ReadOnlyFilesystem | PermissionDenied => Cause::Invalid,
            _ => Cause::Other,
        };
        wire::send::<Answer>(&self.socket, &Err(Failure { cause, message: error.to_string() }))
    }

    /// Makes a path absolute, and expands `~`.
    pub fn resolve(&self, path: &str) -> io::Result<PathBuf> {
        let full = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => std::env::current_dir()?.join(path),
        };
        Ok(full.components().collect())
    }

    pub fn make_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)?;
        std::os::unix::fs::lchown(path, Some(self.uid), Some(self.gid))
    }

    pub fn make_parents(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> =
            path.ancestors().skip(1).take_while(|parent| !parent.exists()).collect();
        for folder in missing.into_iter().rev() {
            match self.make_folder(folder) {
                // Another request has just made it.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                other => other?,
            }
        }
        Ok(())
    }
}
