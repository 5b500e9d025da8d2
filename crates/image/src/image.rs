//! Resolves a source to one image for this platform, and streams its layers.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use crate::compression::{Stream, decompress};
use crate::credentials::docker_credentials;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::local::LocalImage;
use crate::oci::{self, Config, Descriptor, Document, ImageFile, IndexEntry};
use crate::progress::ProgressReader;
use crate::reference::Source;
use crate::registry::Registry;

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
    backend: Backend,
}

pub struct Layer {
    /// Its size at the source, which is what progress counts.
    pub size: u64,
    location: LayerLocation,
    /// The digest of its plain tar stream.
    diff_id: Option<Digest>,
}

enum LayerLocation {
    Blob(Descriptor),
    Member(String),
    Whole,
}

/// Where blobs are read from.
enum Backend {
    Registry(Box<Registry>),
    Local(LocalImage),
}

/// An element of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerSaveEntry {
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
        Self::from_document(Backend::Registry(Box::new(registry)), digest, document)
    }

    fn from_path(path: &Path, name: Option<&str>) -> Result<Self> {
        let unreadable = |source| Error::File { path: path.to_owned(), source };
        let local = LocalImage::open(path).map_err(unreadable)?;
        let read = |member| oci::read_document(local.member(member).map_err(unreadable)?);
        if local.size_of("oci-layout").is_some() {
            let top = choose_in_layout(path, &read("index.json")?, name)?;
            let backend = Backend::Local(local);
            let document = backend.document(&top)?;
            return Self::from_document(backend, top.digest, document);
        }
        if local.size_of("manifest.json").is_some()
            && let Ok(entries) = oci::parse("manifest.json", &read("manifest.json")?)
        {
            let tags = |entry: &DockerSaveEntry| entry.repo_tags.clone().unwrap_or_default();
            let entry = select_by_name(path, entries, name, tags)?.swap_remove(0);
            let config = read(&entry.config)?;
            let layers = entry
                .layers
                .into_iter()
                .map(|member| (local.size_of(&member).unwrap_or(0), LayerLocation::Member(member)))
                .collect();
            return Self::assemble(Backend::Local(local), Digest::of(&config), &config, layers);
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
            layers: vec![Layer { size, location: LayerLocation::Whole, diff_id: None }],
            backend: Backend::Local(local),
        })
    }

    fn from_document(backend: Backend, digest: Digest, mut document: Vec<u8>) -> Result<Self> {
        for _ in 0..MAX_INDEX_DEPTH {
            match oci::parse("the image's manifest", &document)? {
                Document::Index { manifests } => {
                    document = backend.document(oci::choose(&manifests)?)?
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
                    let config = oci::read_document(backend.blob(&manifest.config)?)?;
                    let layers = manifest
                        .layers
                        .into_iter()
                        .map(|blob| (blob.size, LayerLocation::Blob(blob)))
                        .collect();
                    return Self::assemble(backend, digest, &config, layers);
                }
            }
        }
        Err(Error::Invalid(format!(
            "the image's indexes are nested more than {MAX_INDEX_DEPTH} deep"
        )))
    }

    fn assemble(
        backend: Backend,
        digest: Digest,
        config: &[u8],
        layers: Vec<(u64, LayerLocation)>,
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
            .map(|((size, location), diff_id)| Layer { size, location, diff_id: Some(diff_id) });
        Ok(Self { digest, config: file.config, layers: layers.collect(), backend })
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
        let stored = match (&layer.location, &self.backend) {
            (LayerLocation::Blob(blob), backend) => backend.blob(blob)?,
            (LayerLocation::Member(name), Backend::Local(local)) => local.member(name)?,
            (LayerLocation::Whole, Backend::Local(local)) => local.as_layer()?,
            (_, Backend::Registry(_)) => {
                return Err(Error::Invalid("the layer belongs to another image".to_owned()));
            }
        };
        let (plain, _) = decompress(ProgressReader(stored, progress))?;
        Ok(match &layer.diff_id {
            Some(diff_id) => Box::new(diff_id.verify(None, plain)),
            None => plain,
        })
    }
}

impl Backend {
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

/// The manifest or the index that the `index.json` of an OCI layout has for `name`.
fn choose_in_layout(path: &Path, index: &[u8], name: Option<&str>) -> Result<Descriptor> {
    let Document::Index { manifests } = oci::parse("index.json", index)? else {
        return Err(Error::Invalid(format!("the index.json of {path:?} is not an index")));
    };
    let names = |entry: &IndexEntry| {
        let annotations = &entry.descriptor.annotations;
        NAME_ANNOTATIONS.iter().filter_map(|&key| annotations.get(key).cloned()).collect()
    };
    oci::choose(&select_by_name(path, manifests, name, names)?).cloned()
}

/// The images called `name`, at least one. With no name given, all must have the same one.
fn select_by_name<T>(
    path: &Path,
    mut images: Vec<T>,
    name: Option<&str>,
    names_of: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let all: Vec<String> = images.iter().flat_map(&names_of).collect();
    if let Some(name) = name {
        images.retain(|image| names_of(image).iter().any(|own| is_same_name(name, own)));
    }
    let is_ambiguous =
        name.is_none() && images.iter().any(|image| names_of(image) != names_of(&images[0]));
    if images.is_empty() || is_ambiguous {
        return Err(Error::Invalid(format!(
            "{path:?} holds the images {all:?}; choose one with oci:PATH:NAME"
        )));
    }
    Ok(images)
}

/// A stored name is a bare tag, or a full reference, which has many spellings.
fn is_same_name(wanted: &str, stored: &str) -> bool {
    if wanted == stored {
        return true;
    }
    match (wanted.parse::<Source>(), stored.parse::<Source>()) {
        (Ok(wanted), Ok(reference)) => stored.contains([':', '/']) && wanted == reference,
        _ => false,
    }
}
