//! Empty ext4 file systems.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use ramet_snapshot::PAGE;
use ramet_snapshot::stream::PageWriter;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::error::{Error, Result, cannot};
use crate::program;

/// Makes `path` a sparse file of `bytes` bytes that holds an empty file system.
pub fn format_disk(path: &Path, bytes: u64) -> Result<()> {
    let mke2fs = program::find("mke2fs").next().ok_or(Error::NoMke2fs)?;
    File::create(path).and_then(|file| file.set_len(bytes)).map_err(cannot("create", path))?;
    let mut command = Command::new(mke2fs);
    command.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0"]);
    // Whatever is left for the guest to initialize, every clone would write again.
    command.args(["-E", "lazy_itable_init=0,lazy_journal_init=0,root_owner=0:0"]);
    program::output(command.arg(path)).map(drop)
}

/// Writes an empty file system of `bytes` bytes as a page stream.
pub fn blank_disk(bytes: u64, to: impl Write) -> Result<()> {
    let scratch =
        tempfile::NamedTempFile::new().map_err(cannot("write in", &std::env::temp_dir()))?;
    format_disk(scratch.path(), bytes)?;
    let disk = scratch.into_file();
    let mut writer = PageWriter::new(to);
    let mut next = 0;
    while next < bytes / PAGE {
        let start = match seek(&disk, SeekFrom::Data(next * PAGE)) {
            Err(Errno::NXIO) => break,
            found => found.map_err(std::io::Error::from)?,
        };
        let end = seek(&disk, SeekFrom::Hole(start)).map_err(std::io::Error::from)?;
        next = end.div_ceil(PAGE).min(bytes / PAGE);
        writer.copy(start / PAGE..next, |page, data| disk.read_exact_at(data, page * PAGE))?;
    }
    Ok(writer.finish()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_large_blank_disk_is_a_short_stream_that_starts_with_the_superblock() {
        const RUN_HEADER: usize = 20;
        let mut stream = Vec::new();
        super::blank_disk(8 << 30, &mut stream).unwrap();
        assert_eq!(stream[RUN_HEADER + 1024 + 0x38..][..2], [0x53, 0xef]);
        assert!(stream.len() < 8 << 20, "{} bytes", stream.len());
    }
}
