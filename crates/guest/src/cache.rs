//! The kernels that a user has, and which of them new guests boot.
//!
//! Each is a bundle in a folder that is named after its digest, and appears whole or not at all.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::apt::Apt;
use crate::assets::GuestAssets;
use crate::bundle::{Bundle, DIGEST_LENGTH, write_synced};
use crate::error::{Error, Result, cannot};
use crate::release::Release;
use crate::sources;

const FOLDER: &str = "kernels";
/// Holds the digest of the kernel that new guests boot.
const CURRENT: &str = "current";
/// Holds the size and the time of the shipped bundle, as it was when it was last read.
const SHIPPED_STAMP: &str = "shipped";
/// In each kernel's folder: its release and its origin, a line each.
const ABOUT: &str = "about";
/// Where the first release kept its one kernel.
const FIRST_RELEASE_FOLDER: &str = "stock-1";
/// Besides the current one. They are there to go back to, and a command may still be reading one.
const KEPT_KERNELS: usize = 2;

/// Where a kernel came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// With Ramet's own package.
    Shipped,
    Apt,
    /// It is the one that this machine runs.
    Host,
    Imported,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Shipped => "shipped",
            Self::Apt => "apt",
            Self::Host => "host",
            Self::Imported => "imported",
        })
    }
}

#[derive(Clone, Debug)]
pub struct CachedKernel {
    pub digest: String,
    pub release: Release,
    pub origin: Origin,
    pub added: SystemTime,
    pub is_current: bool,
}

pub struct KernelCache<'a> {
    folder: PathBuf,
    /// The bundle that is installed with Ramet, if there is one.
    shipped: Option<PathBuf>,
    progress: &'a dyn Fn(&str),
}

impl<'a> KernelCache<'a> {
    pub fn new(cache: &Path, shipped: Option<PathBuf>, progress: &'a dyn Fn(&str)) -> Result<Self> {
        let folder = std::path::absolute(cache).map_err(cannot("find", cache))?.join(FOLDER);
        Ok(Self { folder, shipped, progress })
    }

    /// The current kernel, if one is to be had without a download.
    pub fn current(&self) -> Result<Option<GuestAssets>> {
        let has_first_release = || self.folder.with_file_name(FIRST_RELEASE_FOLDER).exists();
        if self.unread_shipped().is_some() || (self.chosen().is_none() && has_first_release()) {
            let adopted = self.change(|_| self.adopt_local());
            // A cache that is shared and read-only still serves.
            if self.chosen().is_none() {
                adopted?;
            }
        }
        Ok(self.chosen().map(|digest| self.assets(&digest)))
    }

    /// The current kernel, which is downloaded if there is none. Concurrent first callers download
    /// once between them.
    pub fn obtain(&self) -> Result<GuestAssets> {
        if let Some(assets) = self.current()? {
            return Ok(assets);
        }
        let digest = self.change(|apt| {
            if let Some(digest) = self.chosen() {
                return Ok(digest);
            }
            let (bundle, origin) = match apt
                .kernel()
                .and_then(|paths| sources::from_apt(&paths, apt))
            {
                Ok(bundle) => (bundle, Origin::Apt),
                Err(apt_error) => {
                    (self.progress)("using this machine's own kernel");
                    let neither =
                        |host: Error| Error::NoKernel { apt: apt_error.into(), host: host.into() };
                    (sources::from_this_machine(apt).map_err(neither)?, Origin::Host)
                }
            };
            self.install(&bundle, origin)
        })?;
        Ok(self.assets(&digest))
    }

    /// Makes apt's best kernel the current one, if it is newer. Returns whether it was.
    pub fn update(&self) -> Result<bool> {
        self.current()?;
        self.change(|apt| {
            let current = self.chosen().and_then(|digest| self.describe(&digest));
            let newer = apt.kernel_newer_than(current.as_ref().map(|kernel| &kernel.release));
            let Some(paths) = newer.map_err(|error| Error::NoUpdate(error.into()))? else {
                return Ok(false);
            };
            self.install(&sources::from_apt(&paths, apt)?, Origin::Apt).map(|_| true)
        })
    }

    /// Makes a bundle, or the packages of one kernel, the current one.
    pub fn import(&self, paths: &[PathBuf]) -> Result<()> {
        let previous = self.current().ok().flatten().and_then(|assets| assets.bundle().ok());
        self.change(|apt| {
            (self.progress)("reading the kernel");
            self.install(&sources::from_files(paths, previous, apt)?, Origin::Imported).map(drop)
        })
    }

    /// Writes the current kernel as a bundle.
    pub fn export(&self, to: impl Write) -> Result<()> {
        Ok(self.obtain()?.bundle()?.write_file(to)?)
    }

    /// Makes the kernel with this digest or release the current one.
    pub fn select(&self, name: &str) -> Result<()> {
        self.current()?;
        self.change(|_| {
            let is_named =
                |kernel: &CachedKernel| kernel.digest == name || kernel.release.0 == name;
            let kernel = self.stored().into_iter().find(is_named);
            self.replace(CURRENT, &kernel.ok_or_else(|| Error::NoSuchKernel(name.into()))?.digest)
        })
    }

    /// The newest addition comes first.
    pub fn list(&self) -> Result<Vec<CachedKernel>> {
        self.current()?;
        Ok(self.stored())
    }

    fn stored(&self) -> Vec<CachedKernel> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut kernels: Vec<_> =
            entries.filter_map(|entry| self.describe(entry.file_name().to_str()?)).collect();
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.added));
        kernels
    }

    fn describe(&self, digest: &str) -> Option<CachedKernel> {
        let path = Some(self.folder.join(digest).join(ABOUT)).filter(|_| is_digest(digest))?;
        let about = fs::read_to_string(&path).ok()?;
        let (release, origin) = about.trim().split_once('\n')?;
        let origins = [Origin::Shipped, Origin::Apt, Origin::Host, Origin::Imported];
        Some(CachedKernel {
            digest: digest.into(),
            release: Release(release.into()),
            origin: origins.into_iter().find(|known| known.to_string() == origin)?,
            added: path.metadata().and_then(|status| status.modified()).ok()?,
            is_current: self.chosen().is_some_and(|chosen| chosen == digest),
        })
    }

    fn chosen(&self) -> Option<String> {
        let digest = fs::read_to_string(self.folder.join(CURRENT)).ok();
        digest.filter(|digest| is_digest(digest) && self.folder.join(digest).exists())
    }

    fn assets(&self, digest: &str) -> GuestAssets {
        GuestAssets::new(self.folder.join(digest), digest)
    }

    /// The shipped bundle and its stamp, if it has changed since it was read, or is needed again.
    fn unread_shipped(&self) -> Option<(&Path, String)> {
        let path = self.shipped.as_deref()?;
        let status = path.metadata().ok()?;
        let stamp = format!("{} {}", status.len(), status.mtime());
        let is_read =
            fs::read_to_string(self.folder.join(SHIPPED_STAMP)).is_ok_and(|read| read == stamp);
        (!is_read || self.chosen().is_none()).then_some((path, stamp))
    }

    /// Takes the shipped bundle, unless the user has a newer kernel or chose their own. With neither,
    /// takes the first release's kernel.
    fn adopt_local(&self) -> Result<()> {
        if let Some((path, stamp)) = self.unread_shipped() {
            (self.progress)("unpacking the guest kernel");
            let bundle = Bundle::read_file(path)?;
            let stays = |current: CachedKernel| {
                current.origin == Origin::Imported || current.release.is_newer_than(&bundle.release)
            };
            if !self.chosen().and_then(|digest| self.describe(&digest)).is_some_and(stays) {
                self.install(&bundle, Origin::Shipped)?;
            }
            self.replace(SHIPPED_STAMP, &stamp)?;
        } else if self.chosen().is_none()
            && let Ok(bundle) =
                Bundle::read_folder(&self.folder.with_file_name(FIRST_RELEASE_FOLDER))
        {
            let is_debians = bundle.release.0.ends_with("-cloud-amd64");
            self.install(&bundle, if is_debians { Origin::Apt } else { Origin::Host })?;
        }
        Ok(())
    }

    /// Runs `work` under the cache's lock, with an empty scratch folder.
    fn change<T>(&self, work: impl FnOnce(&mut Apt) -> Result<T>) -> Result<T> {
        fs::create_dir_all(&self.folder).map_err(cannot("create", &self.folder))?;
        let lock = File::open(&self.folder).map_err(cannot("open", &self.folder))?;
        if lock.try_lock().is_err() {
            (self.progress)("waiting for another command to get the guest kernel");
            lock.lock().map_err(cannot("lock", &self.folder))?;
        }
        let scratch = self.scratch();
        _ = fs::remove_dir_all(&scratch);
        fs::create_dir(&scratch).map_err(cannot("create", &scratch))?;
        let outcome = work(&mut Apt::new(&scratch, self.progress));
        _ = fs::remove_dir_all(&scratch);
        outcome
    }

    /// The name is fixed, so that what a killed process left is cleared by the next.
    fn scratch(&self) -> PathBuf {
        self.folder.join("partial")
    }

    /// Stores a bundle as the current kernel, and returns its digest.
    fn install(&self, bundle: &Bundle, origin: Origin) -> Result<String> {
        let digest = bundle.digest();
        let folder = self.folder.join(&digest);
        let set_aside = |name: &str| fs::rename(self.folder.join(name), self.scratch().join(name));
        let store = || -> io::Result<()> {
            let draft = self.scratch().join("draft");
            bundle.write_folder(&draft)?;
            write_synced(&draft.join(ABOUT), format!("{}\n{origin}\n", bundle.release).as_bytes())?;
            // A sound copy stays, since another command may be reading it.
            if Bundle::read_folder(&folder).is_ok_and(|stored| stored.digest() == digest) {
                return fs::rename(draft.join(ABOUT), folder.join(ABOUT));
            }
            _ = set_aside(&digest);
            fs::rename(draft, &folder)
        };
        store().map_err(cannot("write", &folder))?;
        self.replace(CURRENT, &digest)?;
        for old in self.stored().iter().filter(|kernel| !kernel.is_current).skip(KEPT_KERNELS) {
            _ = set_aside(&old.digest);
        }
        Ok(digest)
    }

    fn replace(&self, name: &str, text: &str) -> Result<()> {
        let (draft, path) = (self.scratch().join(name), self.folder.join(name));
        let written = write_synced(&draft, text.as_bytes()).and_then(|()| fs::rename(draft, &path));
        written.and_then(|()| File::open(&self.folder)?.sync_all()).map_err(cannot("write", &path))
    }
}

fn is_digest(name: &str) -> bool {
    name.len() == DIGEST_LENGTH && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bundle::tests::bundle;

    fn write_bundle(path: &Path, release: &str) {
        let file = File::create(path).unwrap();
        bundle(release).write_file(&file).unwrap();
        let seconds = Release(release.into()).numbers().iter().sum::<u32>().into();
        file.set_modified(SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(seconds))
            .unwrap();
    }

    fn current(cache: &KernelCache) -> String {
        let kernel = cache.list().unwrap().into_iter().find(|kernel| kernel.is_current).unwrap();
        format!("{} {}", kernel.release, kernel.origin)
    }

    #[test]
    fn a_newer_shipped_kernel_takes_over_unless_the_user_has_imported_one() {
        let folder = tempfile::tempdir().unwrap();
        let [shipped, own] = ["shipped", "own"].map(|name| folder.path().join(name));
        let cache = KernelCache::new(folder.path(), Some(shipped.clone()), &|_| {}).unwrap();
        for (release, expected) in
            [("6.12.2", "6.12.2"), ("6.12.3", "6.12.3"), ("6.12.1", "6.12.3")]
        {
            write_bundle(&shipped, release);
            assert_eq!(current(&cache), format!("{expected} shipped"));
        }
        cache.select("6.12.2").unwrap();
        assert_eq!(current(&cache), "6.12.2 shipped");

        write_bundle(&own, "6.1.0");
        cache.import(&[own]).unwrap();
        write_bundle(&shipped, "6.12.9");
        assert_eq!(current(&cache), "6.1.0 imported");
    }

    #[test]
    fn only_three_kernels_are_kept_and_importing_one_again_repairs_it() {
        let folder = tempfile::tempdir().unwrap();
        let paths = [folder.path().join("bundle")];
        let cache = KernelCache::new(folder.path(), None, &|_| {}).unwrap();
        for release in ["6.12.1", "6.12.2", "6.12.3", "6.12.4"] {
            write_bundle(&paths[0], release);
            cache.import(&paths).unwrap();
        }
        assert_eq!(cache.list().unwrap().len(), 3);
        fs::write(cache.obtain().unwrap().busybox(), "damaged").unwrap();
        assert!(cache.obtain().unwrap().check().is_err());
        cache.import(&paths).unwrap();
        cache.obtain().unwrap().check().unwrap();
    }

    #[test]
    fn the_first_releases_kernel_is_taken_over() {
        let folder = tempfile::tempdir().unwrap();
        let old = folder.path().join(FIRST_RELEASE_FOLDER);
        bundle("6.12.1-cloud-amd64").write_folder(&old).unwrap();
        fs::write(old.join("digest"), "0123456789abcdef").unwrap();
        let cache = KernelCache::new(folder.path(), None, &|_| {}).unwrap();
        assert_eq!(current(&cache), "6.12.1-cloud-amd64 apt");
    }
}
