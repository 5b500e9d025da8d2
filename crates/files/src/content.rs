//! Opens a file for an archive, whose header must give the size before the content.
//!
//! The size that `stat` gives cannot be relied on: it is 0 for most files under `/proc` and 4096
//! under `/sys`, and any file may change between the `stat` and the read.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use crate::node::BUFFER_SIZE;
use crate::temporary::TemporaryFile;

pub(crate) struct Content {
    pub size: u64,
    /// A large file that grows meanwhile has more than `size` bytes, and one that shrinks has fewer.
    pub bytes: Box<dyn Read>,
}

impl Content {
    pub fn open(path: &Path) -> io::Result<Self> {
        // A file such as `/proc/kmsg` would wait for ever at its end.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let mut start = Vec::with_capacity(BUFFER_SIZE);
        (&file).take(BUFFER_SIZE as u64).read_to_end(&mut start)?;
        if start.len() < BUFFER_SIZE {
            return Ok(Self { size: start.len() as u64, bytes: Box::new(Cursor::new(start)) });
        }
        if let Some(size) = true_size(&file)? {
            return Ok(Self { size, bytes: Box::new(Cursor::new(start).chain(file)) });
        }
        let mut copy = TemporaryFile::scratch()?.file;
        copy.write_all(&start)?;
        let size = start.len() as u64 + io::copy(&mut file, &mut copy)?;
        copy.rewind()?;
        Ok(Self { size, bytes: Box::new(copy) })
    }
}

/// The size of a file that holds at least [`BUFFER_SIZE`] bytes, if its content ends where `stat` says.
fn true_size(file: &File) -> io::Result<Option<u64>> {
    let size = file.metadata()?.len();
    if size < BUFFER_SIZE as u64 {
        return Ok(None);
    }
    let is_true = match file.read_at(&mut [0; 2], size - 1) {
        Ok(1) => true,
        // There is more, which is no lie if the file has just grown.
        Ok(2) => file.metadata()?.len() > size,
        _ => false,
    };
    Ok(is_true.then_some(size))
}
