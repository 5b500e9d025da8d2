//! The images that this home has unpacked, by name. With it, a known image needs no registry.

use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

use ramet_image::Digest;
use ramet_protocol::control::Defaults;
use serde::{Deserialize, Serialize};

use super::{Image, family, identify};
use crate::error::{Context, found};
use crate::info::timestamp;
use crate::local::{Staging, names_in};
use crate::{Error, ErrorKind, Name, Ramet, Result, Shape};

/// An image that is ready to run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its full reference, or its path.
    pub name: String,
    /// Changes whenever its contents do.
    pub digest: String,
    /// When it was unpacked.
    pub pulled: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    name: String,
    pub digest: Digest,
    pub bytes: u64,
    pub defaults: Defaults,
    pulled: SystemTime,
}

impl From<Entry> for ImageInfo {
    fn from(entry: Entry) -> Self {
        Self { name: entry.name, digest: entry.digest.to_string(), pulled: timestamp(entry.pulled) }
    }
}

impl Ramet {
    /// Fetches what `image` names now, and builds its template in the default shape.
    pub fn pull_image(&self, image: &str) -> Result<ImageInfo> {
        let image = self.fresh_image(image)?;
        let known = self.catalog_entry(&image.name)?.is_some();
        self.template_of(&image, &Shape::default())
            .inspect_err(|_| _ = self.abandon(&image, known))?;
        self.catalog_entry(&image.name)?.map(Into::into).ok_or_else(|| missing(&image.name))
    }

    /// All images, by name.
    pub fn images(&self) -> Result<Vec<ImageInfo>> {
        let mut images: Vec<ImageInfo> = self.catalog()?.into_iter().map(Into::into).collect();
        images.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(images)
    }

    /// Removes an image with its templates. VMs and snapshots that came from it are not harmed.
    pub fn remove_image(&self, image: &str) -> Result<()> {
        let (name, _) = identify(image)?;
        self.release(&self.catalog_entry(&name)?.ok_or_else(|| missing(&name))?)?;
        self.forget(&name)
    }

    /// Takes out what a pull that failed had stored. A name that was `known` stands for what it did.
    fn abandon(&self, image: &Image, known: bool) -> Result<()> {
        if !known {
            self.forget(&image.name)?;
        }
        let listed = self.catalog()?.iter().any(|entry| entry.digest == image.digest);
        if listed { Ok(()) } else { self.host().remove_family(family(&image.digest)) }
    }

    fn forget(&self, name: &str) -> Result<()> {
        let removed = found(std::fs::remove_file(self.catalog_path(name)));
        removed.map(drop).cannot(format_args!("remove {name}"))
    }

    pub(crate) fn is_remembered(&self, image: &Image) -> Result<bool> {
        Ok(self.catalog_entry(&image.name)?.is_some_and(|entry| entry.digest == image.digest))
    }

    pub(crate) fn remember_if_new(&self, image: &Image) -> Result<()> {
        self.catalog_entry(&image.name)?.map_or_else(|| self.remember(image), |_| Ok(()))
    }

    /// Enters an image whose disk is stored, and drops what its name stood for before.
    pub(crate) fn remember(&self, image: &Image) -> Result<()> {
        let old = self.catalog_entry(&image.name)?;
        if old.as_ref().is_some_and(|old| old.digest == image.digest) {
            return Ok(());
        }
        let (name, digest, defaults) =
            (image.name.clone(), image.digest.clone(), image.defaults.clone());
        let entry = Entry { name, digest, bytes: image.bytes, defaults, pulled: SystemTime::now() };
        let staging = Staging::new(&self.config().home)?;
        let write = || {
            let mut file = staging.0.immutable("entry")?;
            file.write_all(&serde_json::to_vec(&entry)?)?;
            file.sync_all()?;
            std::fs::create_dir_all(self.catalog_folder())?;
            std::fs::rename(staging.0.path.join("entry"), self.catalog_path(&image.name))
        };
        write().cannot(format_args!("record {}", image.name))?;
        old.iter().try_for_each(|old| self.release(old))
    }

    /// Removes the disks and templates of an entry, unless another name has its digest.
    fn release(&self, entry: &Entry) -> Result<()> {
        let shared = self
            .catalog()?
            .iter()
            .any(|other| other.digest == entry.digest && other.name != entry.name);
        if shared { Ok(()) } else { self.host().remove_family(family(&entry.digest)) }
    }

    pub(super) fn catalog_entry(&self, name: &str) -> Result<Option<Entry>> {
        read(self.catalog_path(name))
    }

    fn catalog(&self) -> Result<Vec<Entry>> {
        let files = names_in(&self.catalog_folder()).cannot("list images")?;
        files.iter().filter_map(|file| read(self.catalog_folder().join(file)).transpose()).collect()
    }

    /// Each host has a store, and so a catalog, of its own.
    fn catalog_folder(&self) -> PathBuf {
        self.config().home.join("images").join(self.config().host.to_string())
    }

    fn catalog_path(&self, name: &str) -> PathBuf {
        self.catalog_folder().join(Name::internal("entry", name).as_str())
    }
}

fn read(path: PathBuf) -> Result<Option<Entry>> {
    let read = || -> std::io::Result<_> { Ok(serde_json::from_slice(&std::fs::read(&path)?)?) };
    found(read()).cannot(format_args!("read {}", path.display()))
}

fn missing(name: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format_args!("there is no image named {name}; `ramet image ls` lists them"),
    )
}
