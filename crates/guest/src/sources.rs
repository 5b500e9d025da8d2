//! Finds a kernel and BusyBox: in the distribution's packages, else among the host's own files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::apt::Apt;
use crate::error::{Error, Result, read};
use crate::kernel::{ELF_MAGIC, unpack_kernel};
use crate::modules::{self, ModuleTree};
use crate::program;

pub const KERNEL: &str = "vmlinux";
pub const BUSYBOX: &str = "busybox";
/// The names of BusyBox's commands, one a line.
pub const APPLETS: &str = "applets";
const MODULE_FOLDERS: [&str; 2] = ["usr/lib/modules", "lib/modules"];

/// The content of each file, by its path in the cache.
pub type NamedFiles = Vec<(PathBuf, Vec<u8>)>;

pub fn gather(scratch: &Path, progress: &dyn Fn(&str)) -> Result<NamedFiles> {
    let mut apt = Apt::new(scratch, progress);
    let mut files = packaged_kernel(&mut apt).or_else(|apt_error| {
        progress("using this machine's own kernel");
        installed_kernel(apt_error)
    })?;
    files.extend(packaged_busybox(&mut apt).or_else(installed_busybox)?);
    Ok(files)
}

fn packaged_kernel(apt: &mut Apt) -> Result<NamedFiles> {
    let root = apt.cloud_kernel()?;
    let folder = MODULE_FOLDERS.iter().find_map(|folder| fs::read_dir(root.join(folder)).ok());
    let release = folder.and_then(|mut releases| releases.next()).ok_or(Error::NoModules)?;
    kernel(&root, &release?.file_name().to_string_lossy())
}

fn installed_kernel(apt_error: Error) -> Result<NamedFiles> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    kernel(Path::new("/"), &release).map_err(|source| Error::NoKernel {
        apt: apt_error.into(),
        release,
        source: source.into(),
    })
}

fn packaged_busybox(apt: &mut Apt) -> Result<NamedFiles> {
    let root = apt.busybox()?;
    busybox(&root.join("bin/busybox")).or_else(|_| busybox(&root.join("usr/bin/busybox")))
}

fn installed_busybox(apt_error: Error) -> Result<NamedFiles> {
    let mut candidates = ["busybox", "busybox.static"].into_iter().flat_map(program::find);
    candidates.find_map(|path| busybox(&path).ok()).ok_or(Error::NoBusyBox(apt_error.into()))
}

fn kernel(root: &Path, release: &str) -> Result<NamedFiles> {
    let [merged, plain] = MODULE_FOLDERS.map(|folder| root.join(folder).join(release));
    let folder = if merged.exists() { merged } else { plain };
    let image = read(&folder.join("vmlinuz"))
        .or_else(|_| read(&root.join(format!("boot/vmlinuz-{release}"))))?;
    let mut files = vec![(KERNEL.into(), unpack_kernel(image)?)];
    let tree = ModuleTree::scan(&folder)?;
    for set in [modules::GUEST, modules::HOST] {
        for (order, (name, content)) in tree.select(&set)?.into_iter().enumerate() {
            files.push((format!("{}/{order:02}-{name}.ko", set.folder).into(), content));
        }
    }
    Ok(files)
}

fn busybox(path: &Path) -> Result<NamedFiles> {
    let binary = read(path)?;
    if is_static(&binary) != Some(true) {
        return Err(Error::NotStatic(path.into()));
    }
    let mut list = Command::new(path);
    let applets = program::output(list.arg("--list"))?;
    Ok(vec![(BUSYBOX.into(), binary), (APPLETS.into(), applets.into())])
}

/// Whether a 64-bit ELF file names no interpreter.
fn is_static(elf: &[u8]) -> Option<bool> {
    const TABLE_OFFSET: usize = 0x20;
    const TABLE_LENGTH: usize = 0x38;
    const INTERPRETER: [u8; 4] = 3_u32.to_le_bytes();
    const HEADER_SIZE: usize = 56;
    let table = usize::from_le_bytes(*elf.get(TABLE_OFFSET..)?.first_chunk()?);
    let count = u16::from_le_bytes(*elf.get(TABLE_LENGTH..)?.first_chunk()?);
    let mut headers = elf.get(table..)?.chunks(HEADER_SIZE).take(count.into());
    Some(elf.starts_with(ELF_MAGIC) && !headers.any(|header| header.starts_with(&INTERPRETER)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_is_static_and_the_hosts_shell_is_not() {
        assert_eq!(is_static(crate::agent::BINARY), Some(true));
        assert_eq!(is_static(&fs::read("/bin/sh").unwrap()), Some(false));
    }
}
