//! A *bundle*: a kernel, the modules that Ramet needs of it, BusyBox, and their licences.
//!
//! As a file it is a tar archive, compressed with zstd. In the cache it is a folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, cannot, read};
use crate::modules;
use crate::release::Release;

pub const KERNEL: &str = "vmlinux";
pub const BUSYBOX: &str = "busybox";
/// The names of BusyBox's commands, one a line.
pub const APPLETS: &str = "applets";
/// Has a folder for each package, with its copyright file and the name of its source.
pub const NOTICES: &str = "notices";
/// In hex digits.
pub const DIGEST_LENGTH: usize = 16;
/// For a bundle or a package, unpacked.
pub const MAX_BYTES: u64 = 1 << 30;
const MAX_FILES: usize = 1000;
const COMPRESSION_LEVEL: i32 = 9;

/// The content of each file, by its path in the bundle.
pub type Files = BTreeMap<String, Vec<u8>>;

pub struct Bundle {
    pub files: Files,
    pub release: Release,
}

impl Bundle {
    pub fn new(files: Files) -> Result<Self> {
        if let Some(name) = files.keys().find(|name| !is_member(name)) {
            return Err(Error::BadBundle(format!("it has a file named {name:?}")));
        }
        if let Some(name) =
            [KERNEL, BUSYBOX, APPLETS].iter().find(|name| !files.contains_key(**name))
        {
            return Err(Error::BadBundle(format!("it has no file named {name}")));
        }
        let no_release = || Error::BadBundle("its kernel does not say which Linux it is".into());
        Ok(Self { release: Release::of(&files[KERNEL]).ok_or_else(no_release)?, files })
    }

    /// Nothing of the archive is written anywhere, so its names cannot lead astray.
    pub fn read_file(path: &Path) -> Result<Self> {
        let read_files = || {
            let mut plain = zstd::Decoder::new(File::open(path)?)?.take(MAX_BYTES);
            let mut files = Files::new();
            for entry in tar::Archive::new(&mut plain).entries()? {
                let mut entry = entry?;
                if files.len() == MAX_FILES {
                    return Err(io::Error::other(format!("it has over {MAX_FILES} files")));
                }
                if entry.header().entry_type().is_file() {
                    let name = entry.path()?.to_string_lossy().trim_start_matches("./").into();
                    entry.read_to_end(files.entry(name).or_default())?;
                }
            }
            // The checksum comes last.
            io::copy(&mut plain, &mut io::sink())?;
            if plain.limit() == 0 {
                return Err(io::Error::other("it unpacks to over 1 GiB"));
            }
            Ok(files)
        };
        Self::new(read_files().map_err(cannot("read the kernel bundle", path))?)
    }

    pub fn write_file(&self, to: impl Write) -> io::Result<()> {
        let mut compressed = zstd::Encoder::new(to, COMPRESSION_LEVEL)?;
        compressed.include_checksum(true)?;
        let mut archive = tar::Builder::new(compressed);
        for (name, content) in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, &content[..])?;
        }
        archive.into_inner()?.finish()?.flush()
    }

    /// Whatever else the folder holds is left out.
    pub fn read_folder(folder: &Path) -> Result<Self> {
        let mut paths = Vec::<PathBuf>::new();
        let note = |path: &Path, _: &_| {
            paths.push(path.into());
            Ok(())
        };
        ramet_files::walk(folder, note).map_err(cannot("list", folder))?;
        let mut files = Files::new();
        for path in paths.iter().filter(|path| path.is_file()) {
            let name = path.strip_prefix(folder).unwrap_or(path).to_string_lossy();
            if is_member(&name) {
                files.insert(name.into(), read(path)?);
            }
        }
        Self::new(files)
    }

    pub fn write_folder(&self, folder: &Path) -> io::Result<()> {
        for set in [modules::GUEST, modules::HOST] {
            fs::create_dir_all(folder.join(set.folder))?;
        }
        self.files.iter().try_for_each(|(name, content)| write_synced(&folder.join(name), content))
    }

    /// Of the names and the content of all that a guest gets.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, content) in self.files.iter().filter(|(name, _)| !name.starts_with(NOTICES)) {
            hasher.update(name.as_bytes()).update(blake3::hash(content).as_bytes());
        }
        hasher.finalize().to_hex()[..DIGEST_LENGTH].into()
    }
}

pub fn write_synced(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("a file is in a folder"))?;
    let mut file = File::create(path)?;
    file.write_all(content)?;
    file.sync_all()
}

fn is_member(path: &str) -> bool {
    let is_plain = |name: &str| !name.is_empty() && !name.starts_with('.');
    match path.split('/').collect::<Vec<_>>()[..] {
        [KERNEL | BUSYBOX | APPLETS] => true,
        [NOTICES, package, name] => is_plain(package) && is_plain(name),
        [folder, name] => {
            [modules::GUEST.folder, modules::HOST.folder].contains(&folder) && is_plain(name)
        }
        _ => false,
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn bundle(release: &str) -> Bundle {
        let kernel = format!("\x7fELF Linux version {release} (builder)");
        let files = [
            (KERNEL, &kernel[..]),
            (BUSYBOX, ""),
            (APPLETS, "sh\n"),
            ("guest-modules/00-a.ko", "a"),
        ];
        Bundle::new(files.map(|(name, content)| (name.into(), content.into())).into()).unwrap()
    }

    #[test]
    fn a_bundle_reads_back_from_its_file_and_from_no_part_of_it() {
        let (file, written) = (tempfile::NamedTempFile::new().unwrap(), bundle("6.12.1"));
        written.write_file(&file).unwrap();
        assert_eq!(Bundle::read_file(file.path()).unwrap().files, written.files);
        for length in (0..file.as_file().metadata().unwrap().len()).rev() {
            file.as_file().set_len(length).unwrap();
            assert!(Bundle::read_file(file.path()).is_err(), "{length}");
        }
    }

    #[test]
    fn no_name_leads_out_of_the_bundles_folder() {
        for name in ["../x", "/vmlinux", "guest-modules/..", "notices/../x", "notices//x", "origin"]
        {
            let mut files = bundle("6.12.1").files;
            files.insert(name.into(), Vec::new());
            assert!(Bundle::new(files).is_err(), "{name}");
        }
    }
}
