//! Picks kernel modules and what they depend on, in the order in which they load.
//!
//! A package that is only unpacked has no `modules.dep`, so the modules themselves are asked.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::compression::decompress;
use crate::error::{Error, Result, cannot};

const MAX_UNPACKED_SIZE: usize = 256 << 20;

/// The modules for one kind of machine.
pub struct ModuleSet {
    pub folder: &'static str,
    required: &'static [&'static str],
    optional: &'static [&'static str],
}

/// ext4 asks for its checksum by name as it mounts, so it is no recorded dependency.
const CHECKSUM: &str = "crc32c_generic";

pub const GUEST: ModuleSet = ModuleSet {
    folder: "guest-modules",
    required: &[
        "virtio_mmio",
        "virtio_console",
        "virtio_blk",
        "virtio_rng",
        "virtio_net",
        "virtio_balloon",
        "ext4",
    ],
    // With `tcp_diag`, a clone resets the connections that it inherited.
    optional: &[CHECKSUM, "tcp_diag"],
};

/// What the emulated host loads.
pub const HOST: ModuleSet = ModuleSet {
    folder: "host-modules",
    required: &["virtio_console", "virtio_blk", "ext4"],
    optional: &[CHECKSUM, "virtio_pci", "kvm_amd"],
};

/// A module's name, and its uncompressed content.
type Module = (String, Vec<u8>);

/// Reads the file at a path.
type ReadFile<'a> = &'a dyn Fn(&Path) -> Result<Vec<u8>>;

/// A kernel's `lib/modules/RELEASE` folder, in packages or on the disk.
pub struct ModuleTree<'a> {
    files: HashMap<String, PathBuf>,
    built_in: HashSet<String>,
    read: ReadFile<'a>,
}

impl<'a> ModuleTree<'a> {
    /// `paths` are those of all the files in the folder.
    pub fn new(paths: Vec<PathBuf>, read: ReadFile<'a>) -> Result<Self> {
        let list = paths.iter().find(|path| path.ends_with("modules.builtin"));
        let listed = read(list.ok_or(Error::NoModules)?)?;
        let listed = String::from_utf8_lossy(&listed);
        let built_in = listed.lines().filter_map(|line| name_of(line.as_ref())).collect();
        let files = paths.into_iter().filter_map(|path| Some((name_of(&path)?, path))).collect();
        Ok(Self { files, built_in, read })
    }

    pub fn select(&self, set: &ModuleSet) -> Result<Vec<Module>> {
        let mut seen = HashSet::new();
        let mut chosen = Vec::new();
        let present = set.optional.iter().filter(|name| self.files.contains_key(**name));
        for name in set.required.iter().chain(present) {
            self.add(name, &mut seen, &mut chosen)?;
        }
        Ok(chosen)
    }

    fn add(&self, name: &str, seen: &mut HashSet<String>, chosen: &mut Vec<Module>) -> Result<()> {
        if self.built_in.contains(name) || !seen.insert(name.into()) {
            return Ok(());
        }
        let path = self.files.get(name).ok_or_else(|| Error::NoDriver(name.into()))?;
        let stored = (self.read)(path)?;
        let unpacked =
            decompress(&stored, MAX_UNPACKED_SIZE).transpose().map_err(cannot("unpack", path))?;
        let content = unpacked.unwrap_or(stored);
        for dependency in dependencies(&content) {
            self.add(&dependency, seen, chosen)?;
        }
        chosen.push((name.into(), content));
        Ok(())
    }
}

fn name_of(path: &Path) -> Option<String> {
    let file_name = path.file_name()?.to_str()?;
    let (name, _compression) = file_name.split_once(".ko")?;
    Some(name.replace('-', "_"))
}

fn dependencies(module: &[u8]) -> Vec<String> {
    let list = module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"depends="));
    let list = String::from_utf8_lossy(list.unwrap_or_default());
    list.split_terminator(',').map(|name| name.replace('-', "_")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_follow_their_dependencies_and_a_missing_one_is_named() {
        let files = HashMap::from([
            (PathBuf::from("modules.builtin"), "kernel/core.ko\n"),
            ("kernel/top.ko".into(), "\0depends=low-level,core\0"),
            ("kernel/low-level.ko".into(), "\0depends=\0"),
        ]);
        let read = |path: &Path| Ok(files[path].into());
        let tree = ModuleTree::new(files.keys().cloned().collect(), &read).unwrap();
        let select =
            |required| tree.select(&ModuleSet { folder: "", required, optional: &["spare"] });
        let names: Vec<_> = select(&["top"]).unwrap().into_iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["low_level", "top"]);
        assert!(select(&["gone"]).unwrap_err().to_string().contains("gone"));
    }
}
