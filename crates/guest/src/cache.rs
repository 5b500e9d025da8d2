//! The folder that keeps the kernel, its modules and BusyBox. It appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::{Result, cannot};
use crate::modules;
use crate::sources::{self, NamedFiles};

/// Its number goes up when the folder's content, or what is made from it, changes.
const FOLDER: &str = "stock-1";
const DIGEST_FILE: &str = "digest";
/// In hex digits.
pub const DIGEST_LENGTH: usize = 16;

pub struct Cached {
    pub folder: PathBuf,
    /// Of the names and the content of its files.
    pub digest: String,
}

/// Concurrent first callers download once between them. Later ones read one small file.
pub fn open_or_fill(cache: &Path, progress: &dyn Fn(&str)) -> Result<Cached> {
    let cache = std::path::absolute(cache).map_err(cannot("find", cache))?;
    let folder = cache.join(FOLDER);
    let digest = match stored_digest(&folder) {
        Some(digest) => digest,
        None => fill(&cache, &folder, progress)?,
    };
    Ok(Cached { folder, digest })
}

/// Finds nothing until the folder has been filled.
pub fn open(cache: &Path) -> Option<Cached> {
    let folder = std::path::absolute(cache).ok()?.join(FOLDER);
    Some(Cached { digest: stored_digest(&folder)?, folder })
}

fn stored_digest(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join(DIGEST_FILE)).ok().filter(|digest| digest.len() == DIGEST_LENGTH)
}

fn fill(cache: &Path, folder: &Path, progress: &dyn Fn(&str)) -> Result<String> {
    fs::create_dir_all(cache).map_err(cannot("create", cache))?;
    let lock_path = folder.with_extension("lock");
    let lock = File::create(&lock_path).map_err(cannot("create", &lock_path))?;
    if lock.try_lock().is_err() {
        progress("waiting for another download of the guest kernel");
        lock.lock().map_err(cannot("lock", &lock_path))?;
    }
    if let Some(digest) = stored_digest(folder) {
        return Ok(digest);
    }
    // The name is fixed, so that what a killed process left is cleared by the next.
    let scratch = folder.with_extension("partial");
    for stale in [&scratch, folder] {
        _ = fs::remove_dir_all(stale);
    }
    fs::create_dir(&scratch).map_err(cannot("create", &scratch))?;
    let digest = sources::gather(&scratch, progress).and_then(|files| {
        publish(files, &scratch.join(FOLDER), folder).map_err(cannot("write", folder))
    });
    _ = fs::remove_dir_all(&scratch);
    digest
}

fn publish(mut files: NamedFiles, draft: &Path, folder: &Path) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new_derive_key(FOLDER);
    for (name, content) in &files {
        hasher.update(name.as_os_str().as_bytes()).update(blake3::hash(content).as_bytes());
    }
    let digest = hasher.finalize().to_hex()[..DIGEST_LENGTH].to_owned();
    files.push((DIGEST_FILE.into(), digest.clone().into()));
    for set in [modules::GUEST, modules::HOST] {
        fs::create_dir_all(draft.join(set.folder))?;
    }
    for (name, content) in files {
        let mut file = File::create(draft.join(name))?;
        file.write_all(&content)?;
        file.sync_all()?;
    }
    fs::rename(draft, folder)?;
    Ok(digest)
}
