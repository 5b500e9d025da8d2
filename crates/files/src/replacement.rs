//! Writes a file so that its name stands for the old content until all of the new has arrived.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, Write};
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, FallocateFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::node::BUFFER_SIZE;
use crate::temporary::TemporaryFile;

/// The next content of a file. If it is dropped, the file stays as it was.
pub struct Replacement<'a> {
    folder: BorrowedFd<'a>,
    name: &'a Path,
    draft: TemporaryFile,
    method: Method,
}

/// How new content takes the place of the old.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// The new file takes the name, with its own mode, owner and attributes.
    Rename,
    /// The content is copied into the old file. This is for files that cannot be replaced: those
    /// under `/proc` and `/sys`, mount points such as a guest's `/etc/hosts`, and those in a folder
    /// that is read-only.
    Overwrite,
}

impl<'a> Replacement<'a> {
    /// `name` need not exist. A symbolic link of that name is replaced, and never followed.
    pub fn begin(folder: BorrowedFd<'a>, name: &'a Path, mode: Mode) -> io::Result<Self> {
        let is_regular_file = || {
            let status = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
            status.is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_file())
        };
        let (draft, method) = match TemporaryFile::new_in(folder, mode) {
            Ok(draft) => (draft, Method::Rename),
            Err(error) if takes_no_new_files(&error) && is_regular_file() => {
                (TemporaryFile::scratch()?, Method::Overwrite)
            }
            Err(error) => return Err(error),
        };
        Ok(Self { folder, name, draft, method })
    }

    /// Where the new content is written.
    pub fn file(&self) -> &File {
        &self.draft.file
    }

    /// Keeps the old file's inode, so that its other names see the new content too.
    pub fn keep_inode(&mut self) {
        self.method = Method::Overwrite;
    }

    /// Puts the new content in place, and says how.
    pub fn commit(self) -> io::Result<Method> {
        if self.method == Method::Rename {
            match self.draft.persist(self.folder, self.name) {
                // It is a mount point.
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                renamed => return renamed.map(|()| Method::Rename),
            }
        }
        self.overwrite().map(|()| Method::Overwrite)
    }

    fn overwrite(&self) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut target = File::from(fs::openat(self.folder, self.name, flags, Mode::empty())?);
        let length = self.file().metadata()?.len();
        // With its room reserved, the copy cannot run out of space halfway.
        let reserved = fs::fallocate(&target, FallocateFlags::KEEP_SIZE, 0, length);
        if let Err(error @ (Errno::NOSPC | Errno::DQUOT)) = reserved {
            return Err(error.into());
        }
        let mut content = BufReader::with_capacity(BUFFER_SIZE, self.file());
        content.rewind()?;
        // The kernel's own files want their value in one `write`, which `io::copy` does not promise.
        while let chunk @ [_, ..] = content.fill_buf()? {
            target.write_all(chunk)?;
            content.consume(BUFFER_SIZE);
        }
        if target.metadata()?.len() > length {
            target.set_len(length)?;
        }
        Ok(())
    }
}

fn takes_no_new_files(error: &io::Error) -> bool {
    // `/proc` answers "not found".
    matches!(
        error.kind(),
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::NotFound
    )
}
