//! The images that this home has unpacked, by name. With it, a known image needs no registry.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use ramet_core::{Advice, Context, Error, ErrorKind, Name, Result, found};
use ramet_image::{Digest, Source};
use ramet_node::timestamp;
use ramet_protocol::control::Defaults;
use ramet_store::{TemporaryFolders, names_in};
use serde::{Deserialize, Serialize};

use super::source::{Image, ImageLayers, identify, product_kind};
use crate::environment::Environment;

const ENTRY_KIND: &str = "entry";

/// An image that is ready to run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its full reference, or its path. One that is damaged has the name of its file.
    pub name: String,
    /// Changes whenever its contents do.
    pub digest: String,
    /// When it was unpacked.
    pub pulled: String,
    /// What is wrong with its entry, if that cannot be read.
    pub damaged: Option<String>,
}

/// Stored as JSON, so a field that is added needs a default.
#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    digest: Digest,
    bytes: u64,
    defaults: Defaults,
    pulled: SystemTime,
}

impl From<Entry> for ImageInfo {
    fn from(entry: Entry) -> Self {
        let digest = entry.digest.to_string();
        Self { name: entry.name, digest, pulled: timestamp(entry.pulled), damaged: None }
    }
}

pub struct Catalog<'a> {
    env: &'a Environment,
    /// Each host has a store, and so a catalog, of its own.
    folder: PathBuf,
}

impl<'a> Catalog<'a> {
    pub fn of(env: &'a Environment) -> Self {
        Self { env, folder: env.config.home.join("images").join(env.config.host.to_string()) }
    }

    /// An image that was pulled before is taken as it was then. A local one is looked at afresh.
    pub fn open(&self, text: &str) -> Result<Image> {
        if let (name, Some(Source::Registry(reference))) = identify(text)?
            && let Some(Entry { digest, bytes, defaults, .. }) = self.entry(&name)?
        {
            let layers = ImageLayers::Remote(reference.at(digest.clone()));
            return Ok(Image { name, digest, bytes, defaults, layers });
        }
        Image::fetch(self.env, text)
    }

    pub fn info(&self, name: &str) -> Result<ImageInfo> {
        self.entry(name)?.map(Into::into).ok_or_else(|| missing(name))
    }

    pub fn list(&self) -> Result<Vec<ImageInfo>> {
        let mut images = Vec::new();
        for file in self.file_names()? {
            match self.read(&file) {
                Ok(entry) => images.extend(entry.map(ImageInfo::from)),
                Err(error) => images.push(ImageInfo {
                    name: file,
                    digest: String::new(),
                    pulled: timestamp(SystemTime::UNIX_EPOCH),
                    damaged: Some(error.to_string()),
                }),
            }
        }
        images.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(images)
    }

    /// Whether the image's name stands for these very contents.
    pub fn has(&self, image: &Image) -> Result<bool> {
        Ok(self.entry(&image.name)?.is_some_and(|entry| entry.digest == image.digest))
    }

    pub fn enter_if_new(&self, image: &Image) -> Result<()> {
        if self.entry(&image.name)?.is_some() { Ok(()) } else { self.enter(image) }
    }

    /// Enters an image whose disk is stored, and drops what its name stood for before.
    pub fn enter(&self, image: &Image) -> Result<()> {
        let old = self.entry(&image.name)?;
        if old.as_ref().is_some_and(|old| old.digest == image.digest) {
            return Ok(());
        }
        let entry = Entry {
            name: image.name.clone(),
            digest: image.digest.clone(),
            bytes: image.bytes,
            defaults: image.defaults.clone(),
            pulled: SystemTime::now(),
        };
        let staging = TemporaryFolders::new(&self.env.config.home).stage()?;
        let write = || {
            let mut file = staging.folder.immutable("entry")?;
            file.write_all(&serde_json::to_vec(&entry)?)?;
            file.sync_all()?;
            std::fs::create_dir_all(&self.folder)?;
            let target = self.folder.join(file_name(&image.name));
            std::fs::rename(staging.folder.path.join("entry"), target)
        };
        write().cannot(format_args!("record {}", image.name))?;
        match old {
            Some(old) => self.release(&old.digest),
            None => Ok(()),
        }
    }

    /// Removes an image by its name or, if it is damaged, by the name that [`Self::list`] gives it.
    pub fn remove(&self, text: &str) -> Result<()> {
        let files = self.file_names()?;
        if files.iter().any(|file| file == text) {
            return self.remove_file(text);
        }
        let (name, _) = identify(text)?;
        let mut was_there = false;
        for file in &files {
            let entry = self.read(file).unwrap_or(None);
            if *file == file_name(&name) || entry.as_ref().is_some_and(|entry| entry.name == name) {
                was_there = true;
                self.remove_file(file)?;
                if let Some(entry) = entry {
                    self.release(&entry.digest)?;
                }
            }
        }
        if was_there { Ok(()) } else { Err(missing(&name)) }
    }

    /// Takes out what a pull that failed had stored. A name that `was_known` stands for what it did.
    pub fn abandon(&self, image: &Image, was_known: bool) -> Result<()> {
        if !was_known {
            self.remove_file(&file_name(&image.name))?;
        }
        self.release(&image.digest)
    }

    /// Removes the disks and templates of a digest, unless some name stands for it, or may.
    fn release(&self, digest: &Digest) -> Result<()> {
        let text = digest.to_string();
        if self.list()?.iter().any(|image| image.digest == text || image.damaged.is_some()) {
            return Ok(());
        }
        self.env.host.remove_products(&product_kind(digest))
    }

    /// An entry that is damaged counts as none, so the image is fetched again and replaces it.
    fn entry(&self, name: &str) -> Result<Option<Entry>> {
        let file = file_name(name);
        match self.read(&file) {
            Err(error) if error.raw_os_error().is_none() => Ok(None),
            other => other.cannot(format_args!("read {}", self.folder.join(&file).display())),
        }
    }

    fn read(&self, file: &str) -> io::Result<Option<Entry>> {
        let Some(bytes) = found(std::fs::read(self.folder.join(file)))? else { return Ok(None) };
        Ok(Some(serde_json::from_slice(&bytes)?))
    }

    fn remove_file(&self, file: &str) -> Result<()> {
        let path = self.folder.join(file);
        found(std::fs::remove_file(&path))
            .map(drop)
            .cannot(format_args!("remove {}", path.display()))
    }

    fn file_names(&self) -> Result<Vec<String>> {
        let mut files = names_in(&self.folder).cannot("list images")?;
        let is_entry = |name: Name| name.internal_kind() == Some(ENTRY_KIND);
        files.retain(|file| Name::try_from(file.clone()).is_ok_and(is_entry));
        Ok(files)
    }
}

/// Entries that are stored are found by this, so the text that is hashed must stay as it is.
fn file_name(image: &str) -> String {
    Name::internal(ENTRY_KIND, format!("\"{image}\"")).to_string()
}

fn missing(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("there is no image named {name}"))
        .advise(Advice::ListImages)
}
