//! The files that every Linux guest boots from, unless it is given a kernel of its own.

use std::fs;
use std::path::{Path, PathBuf};

use crate::bundle::{APPLETS, BUSYBOX, Bundle, DIGEST_LENGTH, KERNEL};
use crate::error::{Error, Result, cannot, read};
use crate::initramfs::Initramfs;
use crate::modules::{self, ModuleSet};
use crate::release::Release;
use crate::{agent, builtin};

/// The distribution's kernel, its modules and BusyBox, together with Ramet's agent.
#[derive(Clone, Debug)]
pub struct GuestAssets {
    folder: PathBuf,
    id: String,
}

impl GuestAssets {
    pub(crate) fn new(folder: PathBuf, digest: &str) -> Self {
        Self { folder, id: [digest, agent_digest()].concat() }
    }

    /// Reads every file, and checks it against the digest.
    pub fn check(&self) -> Result<Release> {
        self.bundle().map(|bundle| bundle.release)
    }

    pub(crate) fn bundle(&self) -> Result<Bundle> {
        let bundle = Bundle::read_folder(&self.folder).ok();
        let sound = bundle.filter(|bundle| self.id.starts_with(&bundle.digest()));
        sound.ok_or_else(|| Error::DamagedKernel(self.folder.clone()))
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

    fn initramfs_with(&self, set: &ModuleSet) -> Result<Initramfs> {
        let mut archive = with_agent()?;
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

/// The initramfs for a kernel that has all of its drivers built in.
pub fn initramfs_without_modules() -> Result<Vec<u8>> {
    with_agent()?.finish()
}

pub fn agent_digest() -> &'static str {
    &agent::DIGEST[..DIGEST_LENGTH]
}

fn with_agent() -> Result<Initramfs> {
    let mut archive = Initramfs::new()?;
    archive.file("/init", 0o755, agent::BINARY)?;
    Ok(archive)
}
