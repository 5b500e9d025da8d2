//! Finds a kernel and BusyBox: in the distribution's packages, else among the host's own files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::apt::Apt;
use crate::kernel::ELF_MAGIC;
use crate::modules::{self, Tree};
use crate::stock::{APPLETS, BUSYBOX, KERNEL};
use crate::{Error, Result, program, read, unpack_kernel};

/// Files to keep, by their names in the stock's folder.
pub type Parts = Vec<(PathBuf, Vec<u8>)>;

pub fn gather(scratch: &Path, progress: &dyn Fn(&str)) -> Result<Parts> {
    let mut apt = Apt::new(scratch, progress);
    let packaged = apt.cloud_kernel().and_then(|root| packaged_kernel(&root));
    let mut parts = packaged.or_else(|why| own_kernel(&why, progress))?;
    let packaged = apt.busybox().and_then(|root| {
        busybox(&root.join("bin/busybox")).or_else(|_| busybox(&root.join("usr/bin/busybox")))
    });
    parts.extend(packaged.or_else(|packaged| {
        let mut own = ["busybox", "busybox.static"].into_iter().flat_map(program::find);
        own.find_map(|path| busybox(&path).ok()).ok_or_else(|| {
            Error::Missing(format!(
                "cannot get a static BusyBox from apt ({packaged}), and there is none in PATH; \
                 install the package busybox-static (on some distributions, busybox)"
            ))
        })
    })?);
    Ok(parts)
}

const MODULE_FOLDERS: [&str; 2] = ["usr/lib/modules", "lib/modules"];

fn packaged_kernel(root: &Path) -> Result<Parts> {
    let releases = MODULE_FOLDERS.iter().flat_map(|folder| fs::read_dir(root.join(folder)));
    let release = releases.flatten().flatten().next();
    let release = release.ok_or_else(|| Error::Missing("its package holds no modules".into()))?;
    kernel(root, &release.file_name().to_string_lossy())
}

fn own_kernel(packaged: &Error, progress: &dyn Fn(&str)) -> Result<Parts> {
    progress("using this machine's own kernel");
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    kernel(Path::new("/"), &release).map_err(|own| {
        Error::Missing(format!(
            "cannot get a guest kernel from apt ({packaged}) or from this machine ({own}); let \
             apt reach a Debian mirror, or install this machine's kernel package and make \
             /boot/vmlinuz-{release} readable"
        ))
    })
}

fn kernel(root: &Path, release: &str) -> Result<Parts> {
    let [merged, plain] = MODULE_FOLDERS.map(|folder| root.join(folder).join(release));
    let folder = if merged.exists() { merged } else { plain };
    let image = read(&folder.join("vmlinuz"))
        .or_else(|_| read(&root.join(format!("boot/vmlinuz-{release}"))))?;
    let mut parts = vec![(KERNEL.into(), unpack_kernel(image)?)];
    let tree = Tree::scan(&folder)?;
    for set in [modules::GUEST, modules::HOST] {
        for (order, (name, content)) in tree.select(&set)?.into_iter().enumerate() {
            parts.push((format!("{}/{order:02}-{name}.ko", set.folder).into(), content));
        }
    }
    Ok(parts)
}

fn busybox(path: &Path) -> Result<Parts> {
    let binary = read(path)?;
    if is_static(&binary) != Some(true) {
        return Err(Error::Missing(format!("{} is not a static program", path.display())));
    }
    let mut list = Command::new(path);
    let applets = program::output(list.arg("--list"))?;
    Ok(vec![(BUSYBOX.into(), binary), (APPLETS.into(), applets.into())])
}

/// Whether a 64-bit ELF file names no interpreter.
fn is_static(elf: &[u8]) -> Option<bool> {
    const INTERPRETER: [u8; 4] = 3_u32.to_le_bytes();
    const HEADER_SIZE: usize = 56;
    let table = usize::from_le_bytes(*elf.get(0x20..)?.first_chunk()?);
    let count = u16::from_le_bytes(*elf.get(0x38..)?.first_chunk()?);
    let mut headers = elf.get(table..)?.chunks(HEADER_SIZE).take(count.into());
    Some(elf.starts_with(ELF_MAGIC) && !headers.any(|header| header.starts_with(&INTERPRETER)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_is_static_and_the_hosts_shell_is_not() {
        assert_eq!(is_static(crate::stock::AGENT), Some(true));
        assert_eq!(is_static(&fs::read("/bin/sh").unwrap()), Some(false));
    }
}
