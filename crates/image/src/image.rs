//! Resolves a source to one image for this platform, and streams its layers.

use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;

use crate::compression::{Stream, decompress};
use crate::local::Local;
use crate::oci::{self, Document, ImageFile, IndexEntry};
use crate::{Config, Descriptor, Digest, Error, Registry, Result, Source, docker_credentials};

const MAX_LAYERS: usize = 512;
const MAX_INDEX_DEPTH: usize = 4;
/// More than file trees are seen to shrink by. It sizes a sparse disk, so too much costs little.
const COMPRESSION_RATIO: u64 = 4;
const NAME_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub struct Image {
    /// Changes whenever the image does: the digest of its manifest or index where it has one.
    pub digest: Digest,
    pub config: Config,
    /// Lowest first.
    pub layers: Vec<Layer>,
    origin: Origin,
}

pub struct Layer {
    /// Its size at the source, which is what progress counts.
    pub size: u64,
    place: Place,
    /// The digest of its plain tar stream.
    diff_id: Option<Digest>,
}

enum Place {
    Blob(Descriptor),
    Member(String),
    Whole,
}

enum Origin {
    Registry(Box<Registry>),
    Local(Local),
}

/// An element of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

impl Image {
    /// Reads the image's manifest and configuration, with Docker's logins. No layer is read yet.
    pub fn open(source: &Source) -> Result<Self> {
        match source {
            Source::Registry(reference) => {
                Self::from_registry(Registry::new(reference.clone(), docker_credentials))
            }
            Source::Path { path, name } => Self::from_path(path, name.as_deref()),
        }
    }

    pub fn from_registry(registry: Registry) -> Result<Self> {
        let (digest, document) = registry.top_document()?;
        Self::from_document(Origin::Registry(Box::new(registry)), digest, document)
    }

    fn from_path(path: &Path, name: Option<&str>) -> Result<Self> {
        let unreadable = |error| Error::File { path: path.to_owned(), error };
        let local = Local::open(path).map_err(unreadable)?;
        let read = |member| oci::read_document(local.member(member).map_err(unreadable)?);
        if local.size_of("oci-layout").is_some() {
            let Document::Index { manifests } = oci::parse("index.json", &read("index.json")?)?
            else {
                return Err(Error::Invalid(format!("the index.json of {path:?} is not an index")));
            };
            let names = |entry: &IndexEntry| {
                NAME_ANNOTATIONS
                    .iter()
                    .filter_map(|&key| entry.descriptor.annotations.get(key).cloned())
                    .collect()
            };
            let top = oci::choose(&pick(path, manifests, name, names)?)?.clone();
            let origin = Origin::Local(local);
            let document = origin.document(&top)?;
            return Self::from_document(origin, top.digest, document);
        }
        if local.size_of("manifest.json").is_some()
            && let Ok(saved) = oci::parse::<Vec<Saved>>("manifest.json", &read("manifest.json")?)
        {
            let saved =
                pick(path, saved, name, |saved| saved.repo_tags.clone().unwrap_or_default())?
                    .swap_remove(0);
            let config = read(&saved.config)?;
            let layers = saved
                .layers
                .into_iter()
                .map(|member| (local.size_of(&member).unwrap_or(0), Place::Member(member)))
                .collect();
            return Self::assemble(Origin::Local(local), Digest::of(&config), &config, layers);
        }
        if name.is_some() {
            return Err(Error::Invalid(format!(
                "{path:?} is neither an OCI layout nor a `docker save` archive, so it has no \
                 named images"
            )));
        }
        let (digest, size) = local.fingerprint().map_err(unreadable)?;
        Ok(Self {
            digest,
            config: Config::default(),
            layers: vec![Layer { size, place: Place::Whole, diff_id: None }],
            origin: Origin::Local(local),
        })
    }

    fn from_document(origin: Origin, digest: Digest, mut document: Vec<u8>) -> Result<Self> {
        for _ in 0..MAX_INDEX_DEPTH {
            match oci::parse("the image's manifest", &document)? {
                Document::Index { manifests } => {
                    document = origin.document(oci::choose(&manifests)?)?
                }
                Document::Manifest(manifest) => {
                    let kind = &manifest.config.media_type;
                    if !kind.ends_with("image.config.v1+json")
                        && !kind.ends_with("container.image.v1+json")
                    {
                        return Err(Error::Invalid(format!(
                            "this is not an image but a {kind:?}; for a snapshot, use `ramet \
                             snapshot pull`"
                        )));
                    }
                    let config = oci::read_document(origin.blob(&manifest.config)?)?;
                    let layers = manifest
                        .layers
                        .into_iter()
                        .map(|blob| (blob.size, Place::Blob(blob)))
                        .collect();
                    return Self::assemble(origin, digest, &config, layers);
                }
            }
        }
        Err(Error::Invalid(format!(
            "the image's indexes are nested more than {MAX_INDEX_DEPTH} deep"
        )))
    }

    fn assemble(
        origin: Origin,
        digest: Digest,
        config: &[u8],
        layers: Vec<(u64, Place)>,
    ) -> Result<Self> {
        let file: ImageFile = oci::parse("the image's configuration", config)?;
        file.platform.check()?;
        if layers.len() != file.rootfs.diff_ids.len() || layers.len() > MAX_LAYERS {
            return Err(Error::Invalid(format!(
                "the image has {} layers and its configuration lists {}; they must agree, and be \
                 at most {MAX_LAYERS}",
                layers.len(),
                file.rootfs.diff_ids.len()
            )));
        }
        let layers = layers
            .into_iter()
            .zip(file.rootfs.diff_ids)
            .map(|((size, place), diff_id)| Layer { size, place, diff_id: Some(diff_id) });
        Ok(Self { digest, config: file.config, layers: layers.collect(), origin })
    }

    /// A generous guess at the bytes that the unpacked image needs.
    pub fn size_estimate(&self) -> u64 {
        self.layers
            .iter()
            .map(|layer| layer.size.saturating_mul(COMPRESSION_RATIO))
            .fold(0, u64::saturating_add)
    }

    /// One of [`Self::layers`] as a plain tar stream, which fails instead of ending if a digest is wrong.
    /// `progress` is given the size of each piece that arrives from the source.
    pub fn read_layer<'a>(
        &'a self,
        layer: &Layer,
        progress: impl FnMut(u64) + Send + 'a,
    ) -> Result<impl Read + Send + 'a> {
        let stored = match (&layer.place, &self.origin) {
            (Place::Blob(blob), origin) => origin.blob(blob)?,
            (Place::Member(name), Origin::Local(local)) => local.member(name)?,
            (Place::Whole, Origin::Local(local)) => local.as_layer()?,
            (_, Origin::Registry(_)) => {
                return Err(Error::Invalid("the layer belongs to another image".to_owned()));
            }
        };
        let (plain, _) = decompress(Counted(stored, progress))?;
        Ok(match &layer.diff_id {
            Some(diff_id) => Box::new(diff_id.verify(None, plain)),
            None => plain,
        })
    }
}

impl Origin {
    fn blob(&self, blob: &Descriptor) -> Result<Stream<'_>> {
        Ok(match self {
            Self::Registry(registry) => Box::new(registry.blob(blob)?),
            Self::Local(local) => {
                let content = local.member(&format!(
                    "blobs/{}/{}",
                    blob.digest.algorithm(),
                    blob.digest.hex()
                ))?;
                Box::new(blob.digest.verify(Some(blob.size), content))
            }
        })
    }

    fn document(&self, document: &Descriptor) -> Result<Vec<u8>> {
        match self {
            Self::Registry(registry) => registry.document(&document.digest),
            Self::Local(_) => oci::read_document(self.blob(document)?),
        }
    }
}

/// The images called `name`, at least one. With no name given, all must have the same one.
fn pick<T>(
    path: &Path,
    mut images: Vec<T>,
    name: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let all: Vec<String> = images.iter().flat_map(&names).collect();
    let same = |a: &str, b: &str| {
        a == b
            || (b.contains([':', '/'])
                && matches!((a.parse::<Source>(), b.parse::<Source>()), (Ok(a), Ok(b)) if a == b))
    };
    images.retain(|image| name.is_none_or(|name| names(image).iter().any(|own| same(name, own))));
    if images.is_empty()
        || (name.is_none() && images.iter().any(|image| names(image) != names(&images[0])))
    {
        return Err(Error::Invalid(format!(
            "{path:?} holds the images {all:?}; choose one with oci:PATH:NAME"
        )));
    }
    Ok(images)
}

/// A reader that tells a function the size of each read.
pub struct Counted<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(u64)> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| (self.1)(count as u64))
    }
}
