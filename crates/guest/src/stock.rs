//! The parts that every stock guest shares, obtained once and kept in a cache folder.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::initramfs::Initramfs;
use crate::modules::{self, Set};
use crate::sources::{self, Parts};
use crate::{Result, builtin, cannot, read};

pub(crate) static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
pub(crate) const KERNEL: &str = "vmlinux";
pub(crate) const BUSYBOX: &str = "busybox";
pub(crate) const APPLETS: &str = "applets";
const DIGEST: &str = "digest";
/// Its number goes up when the folder's content, or what is made from it, changes.
const FOLDER: &str = "stock-1";
const DIGITS: usize = 16;

#[derive(Clone, Debug)]
pub struct Stock {
    folder: PathBuf,
    id: String,
}

impl Stock {
    /// Concurrent first callers download once between them. Later ones read one small file.
    pub fn obtain(cache: &Path, progress: &dyn Fn(&str)) -> Result<Self> {
        let cache = std::path::absolute(cache).map_err(cannot("find", cache))?;
        let folder = cache.join(FOLDER);
        let digest = match stored_digest(&folder) {
            Some(digest) => digest,
            None => fill(&cache, &folder, progress)?,
        };
        Ok(Self { folder, id: digest + &env!("AGENT_DIGEST")[..DIGITS] })
    }

    /// A digest of the kernel, its modules, BusyBox and the agent.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The kernel, as an ELF file for PVH boot.
    pub fn kernel(&self) -> PathBuf {
        self.folder.join(KERNEL)
    }

    pub fn busybox(&self) -> PathBuf {
        self.folder.join(BUSYBOX)
    }

    /// A guest's initramfs: the agent and the drivers for Ramet's devices.
    pub fn initramfs(&self) -> Result<Vec<u8>> {
        self.initramfs_with(&modules::GUEST)?.finish()
    }

    /// The start of the emulated host's root: the agent, KVM, drivers for QEMU and BusyBox.
    pub fn host_initramfs(&self) -> Result<Initramfs> {
        let mut archive = self.initramfs_with(&modules::HOST)?;
        archive.file("/bin/busybox", 0o755, &read(&self.busybox())?)?;
        for applet in self.applets()? {
            archive.link(format!("/bin/{applet}"), "busybox")?;
        }
        Ok(archive)
    }

    /// The one layer of the `builtin` image, as a tar archive.
    pub fn builtin_layer(&self) -> Result<Vec<u8>> {
        Ok(builtin::layer(&read(&self.busybox())?, &self.applets()?)?)
    }

    fn applets(&self) -> Result<Vec<String>> {
        let list = read(&self.folder.join(APPLETS))?;
        let list = String::from_utf8_lossy(&list);
        Ok(list.lines().filter(|name| *name != BUSYBOX).map(Into::into).collect())
    }

    fn initramfs_with(&self, set: &Set) -> Result<Initramfs> {
        let mut archive = Initramfs::new()?;
        archive.file("/init", 0o755, AGENT)?;
        let folder = self.folder.join(set.folder);
        let entries = fs::read_dir(&folder).map_err(cannot("list", &folder))?;
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        names.sort();
        for name in names {
            archive.file(Path::new("/modules").join(&name), 0o644, &read(&folder.join(&name))?)?;
        }
        Ok(archive)
    }
}

fn stored_digest(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join(DIGEST)).ok().filter(|digest| digest.len() == DIGITS)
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
    let digest = sources::gather(&scratch, progress).and_then(|parts| {
        publish(parts, &scratch.join(FOLDER), folder).map_err(cannot("write", folder))
    });
    _ = fs::remove_dir_all(&scratch);
    digest
}

fn publish(mut parts: Parts, draft: &Path, folder: &Path) -> std::io::Result<String> {
    let mut hasher = blake3::Hasher::new_derive_key(FOLDER);
    for (name, content) in &parts {
        hasher.update(name.as_os_str().as_bytes()).update(blake3::hash(content).as_bytes());
    }
    let digest = hasher.finalize().to_hex()[..DIGITS].to_owned();
    parts.push((DIGEST.into(), digest.clone().into()));
    for set in [modules::GUEST, modules::HOST] {
        fs::create_dir_all(draft.join(set.folder))?;
    }
    for (name, content) in parts {
        let mut file = File::create(draft.join(name))?;
        file.write_all(&content)?;
        file.sync_all()?;
    }
    fs::rename(draft, folder)?;
    Ok(digest)
}
