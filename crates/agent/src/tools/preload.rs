//! `preload`: brings the disk pages that are listed on stdin into the page cache.
//!
//! The kernel caches a file's pages with the file, and the file system's own with the disk. So this
//! finds the files that the pages belong to, and reads the pages through those.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use ramet_protocol::disk_reads;
use rustix::fs::Advice;

use super::extents::{PAGE, PAGE_SIZE, extents};
use crate::boot::DISK;
use crate::support::Context;

const PAGES_PER_READ: usize = 64;

pub fn run() -> io::Result<()> {
    let mut list = Vec::new();
    io::stdin().read_to_end(&mut list)?;
    let mut preloader = Preloader {
        wanted: disk_reads::decode(&list).flatten().collect(),
        device: fs::metadata("/")?.dev(),
        buffer: vec![0; PAGES_PER_READ * PAGE_SIZE],
    };
    let mut folders = vec![PathBuf::from("/")];
    while let Some(folder) = folders.pop() {
        // What cannot be read here, a clone reads for itself.
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if let Ok(Some(folder)) = preloader.visit(&entry.path()) {
                folders.push(folder);
            }
        }
    }
    // No file has claimed these, so they are the file system's.
    let Preloader { wanted, mut buffer, .. } = preloader;
    let disk = File::open(DISK).cannot("open the disk")?;
    read_pages(&disk, &Vec::from_iter(wanted), &mut buffer).cannot("read the disk")
}

struct Preloader {
    /// Pages of the disk that have yet to be read.
    wanted: BTreeSet<u64>,
    /// That of the root file system.
    device: u64,
    buffer: Vec<u8>,
}

impl Preloader {
    /// Reads what is wanted of a file. Returns a folder whose own pages are wanted. Nothing was
    /// looked up in the others, which are most of a large image.
    fn visit(&mut self, path: &Path) -> io::Result<Option<PathBuf>> {
        let status = path.symlink_metadata()?;
        if status.dev() != self.device || !(status.is_file() || status.is_dir()) {
            return Ok(None);
        }
        let file = File::open(path)?;
        let extents = extents(&file)?;
        if status.is_dir() {
            let mut pages = extents.into_iter().flat_map(|extent| extent.on_disk);
            return Ok(pages.any(|page| self.wanted.contains(&page)).then(|| path.into()));
        }
        for extent in extents {
            let wanted = self.wanted.extract_if(extent.on_disk.clone(), |_| true);
            let in_file = wanted.map(|page| page - extent.on_disk.start + extent.first_in_file);
            read_pages(&file, &in_file.collect::<Vec<_>>(), &mut self.buffer)?;
        }
        Ok(None)
    }
}

/// `pages` are in ascending order. No others are read ahead.
fn read_pages(file: &File, pages: &[u64], buffer: &mut [u8]) -> io::Result<()> {
    if pages.is_empty() {
        return Ok(());
    }
    rustix::fs::fadvise(file, 0, None, Advice::Random)?;
    let runs = pages.chunk_by(|page, next| page + 1 == *next);
    for run in runs.flat_map(|run| run.chunks(PAGES_PER_READ)) {
        // A file's last page is short.
        _ = file.read_at(&mut buffer[..run.len() * PAGE_SIZE], run[0] * PAGE)?;
    }
    Ok(())
}
