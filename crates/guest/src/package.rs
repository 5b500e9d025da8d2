//! Reads Debian packages into memory, on any distribution. Nothing is unpacked onto the disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::bundle::{Files, MAX_BYTES, NOTICES};
use crate::compression::decoder;
use crate::error::{Result, cannot};

pub const MAGIC: &[u8] = b"!<arch>\n";
/// The fields of a control file that say where a package's source is.
const SOURCE_FIELDS: [&str; 5] = ["Package:", "Version:", "Source:", "Built-Using:", "Homepage:"];

/// The regular files of one package.
pub struct Package {
    /// By their paths below the root.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    control: String,
}

impl Package {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut archive = ar::Archive::new(File::open(path)?);
            let mut package = Self { files: BTreeMap::new(), control: String::new() };
            while let Some(member) = archive.next_entry() {
                let member = member?;
                let name = member.header().identifier().to_owned();
                if name.starts_with(b"control.tar") {
                    let control = files_in(member)?.remove(Path::new("control"));
                    package.control = String::from_utf8_lossy(&control.unwrap_or_default()).into();
                } else if name.starts_with(b"data.tar") {
                    package.files = files_in(member)?;
                }
            }
            Ok(package)
        };
        read().map_err(cannot("read the package", path))
    }

    /// Its copyright file and the name of its source, as they go into a bundle.
    pub fn notices(&self) -> Files {
        let name = self.control.lines().find_map(|line| line.strip_prefix("Package:"));
        let Some(name) = name.map(str::trim) else { return Files::new() };
        let is_about_source =
            |line: &&str| SOURCE_FIELDS.iter().any(|field| line.starts_with(field));
        let source = self.control.lines().filter(is_about_source).collect::<Vec<_>>().join("\n");
        let mut notices =
            Files::from([(format!("{NOTICES}/{name}/source"), (source + "\n").into())]);
        if let Some(copyright) =
            self.files.get(Path::new(&format!("usr/share/doc/{name}/copyright")))
        {
            notices.insert(format!("{NOTICES}/{name}/copyright"), copyright.clone());
        }
        notices
    }
}

fn files_in(member: impl Read) -> io::Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut plain = decoder(BufReader::new(member))?.take(MAX_BYTES);
    let mut files = BTreeMap::new();
    let mut read_all = || {
        for entry in tar::Archive::new(&mut plain).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() {
                let path = entry.path()?;
                let path = path.strip_prefix(".").unwrap_or(&path).to_owned();
                entry.read_to_end(files.entry(path).or_default())?;
            }
        }
        // The checksum comes last.
        io::copy(&mut plain, &mut io::sink())
    };
    let outcome = read_all();
    if plain.limit() == 0 {
        return Err(io::Error::other("it unpacks to over 1 GiB"));
    }
    outcome.map(|_| files)
}
