//! The *stock kernel*: the one that guests boot unless they are given their own.

use std::cell::RefCell;
use std::path::PathBuf;

use ramet_core::{Advice, Error, ErrorKind, Result};
use ramet_guest::{CachedKernel, GuestAssets, KernelCache};
use serde::Serialize;

use crate::config::Config;
use crate::progress::Progress;

/// Where release packages have the bundle, from the folder above the binary's.
const SHIPPED_BUNDLE: &str = "share/ramet/guest-kernel.tar.zst";

/// A guest kernel, with its modules and BusyBox.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KernelInfo {
    /// A digest of its files.
    pub id: String,
    /// What `uname -r` prints in a guest.
    pub release: String,
    /// Where it came from: `shipped`, `apt`, `host` or `imported`.
    pub origin: String,
    /// When it was added.
    pub added: String,
    /// Whether it is the one that guests boot from now on.
    pub current: bool,
}

impl From<CachedKernel> for KernelInfo {
    fn from(kernel: CachedKernel) -> Self {
        Self {
            id: kernel.digest,
            release: kernel.release.0,
            origin: kernel.origin.to_string(),
            added: ramet_node::timestamp(kernel.added),
            current: kernel.is_current,
        }
    }
}

/// The current kernel, which is downloaded if there is none.
pub fn obtain(config: &Config, progress: &Progress) -> Result<GuestAssets> {
    with_cache(config, progress, |cache| cache.obtain())
}

/// The current kernel, if one is to be had without a download.
pub fn current(config: &Config, progress: &Progress) -> Option<GuestAssets> {
    with_cache(config, progress, |cache| cache.current()).ok().flatten()
}

pub fn with_cache<T>(
    config: &Config,
    progress: &Progress,
    work: impl FnOnce(&KernelCache) -> ramet_guest::Result<T>,
) -> Result<T> {
    // Every call into the emulated host comes here, and must not end the step that it is part of.
    let step = RefCell::new(None);
    let tell = |what: &str| {
        step.take();
        step.replace(Some(progress.step(what)));
    };
    let cache = KernelCache::new(&config.cache_folder(), shipped_bundle(config), &tell);
    cache.and_then(|cache| work(&cache)).map_err(guest_error)
}

pub fn guest_error(error: ramet_guest::Error) -> Error {
    use ramet_guest::Error::*;
    match error {
        NoKernel { .. } | NoUpdate(_) => {
            Error::from_source(ErrorKind::Failed, error).advise(Advice::ImportKernel)
        }
        NoSuchKernel(_) => {
            Error::from_source(ErrorKind::NotFound, error).advise(Advice::ListKernels)
        }
        UnknownFile(_) | BadBundle(_) | NoImage => Error::from_source(ErrorKind::Invalid, error),
        _ => Error::from_source(ErrorKind::Failed, error),
    }
}

fn shipped_bundle(config: &Config) -> Option<PathBuf> {
    let binary = ramet_spawn::binary::pin(&config.binary).ok()?.canonicalize().ok()?;
    Some(binary.parent()?.parent()?.join(SHIPPED_BUNDLE))
}
