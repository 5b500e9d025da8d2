//! The emulated host's root: an initramfs that holds Ramet and nothing of the user's.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::config::Config;
use crate::error::{Result, cannot};

pub const RAMET: &str = "/bin/ramet";
/// Every loader searches one of these unasked, wherever this machine keeps its libraries.
const LIBRARIES: &str = "/usr/lib";
const LIBRARIES_ALIAS: &str = "/usr/lib64";

pub fn build(config: &Config) -> Result<Vec<u8>> {
    let mut files = vec![(config.ramet_binary.clone(), PathBuf::from(RAMET))];
    files.extend(config.extra_files.iter().cloned());
    let mut libraries = Vec::new();
    for (file, _) in &files {
        let is_executable = mode(file)? & 0o111 != 0;
        if is_executable {
            libraries.extend(libraries_of(file)?);
        }
    }
    libraries.sort();
    libraries.dedup();

    let mut archive = config.assets.host_initramfs()?;
    archive.link(LIBRARIES_ALIAS, "lib")?;
    for (outside, inside) in files.iter().chain(&libraries) {
        let content = fs::read(outside).map_err(cannot("read", outside))?;
        archive.file(inside, mode(outside)?, &content)?;
    }
    Ok(archive.finish()?)
}

fn mode(file: &Path) -> Result<u32> {
    Ok(file.metadata().map_err(cannot("read", file))?.permissions().mode())
}

/// Static programs and scripts make `ldd` fail, and rightly list nothing.
fn libraries_of(program: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let listing = Command::new("ldd").arg(program).stdin(Stdio::null()).output();
    let listing = listing.map_err(cannot("run ldd on", program))?;
    Ok(String::from_utf8_lossy(&listing.stdout).lines().filter_map(place).collect())
}

/// Where the file on one line of `ldd`'s output is, and where it goes.
fn place(line: &str) -> Option<(PathBuf, PathBuf)> {
    let (entry, _address) = line.trim().rsplit_once(" (")?;
    let (name, path) = entry.split_once(" => ").unwrap_or((entry, entry));
    // The loader's name is an absolute path, which it keeps.
    path.starts_with('/').then(|| (path.into(), Path::new(LIBRARIES).join(name)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn libraries_share_a_folder_and_the_loader_keeps_its_path() {
        let lines =
            ["\tvdso.so.1 (0x1)", "\tlibc.so.6 => /a b/libc.so.6 (0x2)", "\t/l/ld.so (0x3)"];
        let placed: Vec<_> = lines.into_iter().filter_map(super::place).collect();
        let expected = [("/a b/libc.so.6", "/usr/lib/libc.so.6"), ("/l/ld.so", "/l/ld.so")];
        assert_eq!(placed, expected.map(|(outside, inside)| (outside.into(), inside.into())));
    }
}
