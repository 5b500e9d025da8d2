//! Tells later clones of a template which pages of the image this one had to read.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

use ramet_protocol::disk_reads::{self, MAX_BYTES, MIN_PAGES};

/// `list` is open for appending.
pub fn report(runs: Vec<Range<u64>>, mut list: &File) -> io::Result<()> {
    let pages: u64 = runs.iter().map(|run| run.end - run.start).sum();
    if pages < MIN_PAGES || rustix::fs::fstat(list)?.st_size.cast_unsigned() >= MAX_BYTES {
        return Ok(());
    }
    list.write_all(&disk_reads::encode(runs))
}
