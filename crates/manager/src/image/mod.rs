//! What VMs are made from: an image's layers, and what it says about commands.

mod catalog;

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};

pub use catalog::ImageInfo;
use ramet_image::{Digest, Reference, Source};
use ramet_protocol::control::Defaults;
use ramet_snapshot::PAGE;

use self::catalog::Entry;
use crate::local::{DISK_SIZES, Linux};
use crate::{Error, ErrorKind, Name, Ramet, Result};

const BUILTIN: &str = "builtin";
const GIB: u64 = 1 << 30;
const SPARE_DISK: u64 = 8 * GIB;

pub struct Image {
    pub name: String,
    /// Changes whenever its contents do.
    pub digest: Digest,
    /// About how much room it takes once it is unpacked.
    bytes: u64,
    defaults: Defaults,
    layers: Layers,
}

enum Layers {
    Builtin(ramet_guest::Stock),
    Open(ramet_image::Image),
    /// In a registry, which is asked only if they are needed.
    Remote(Reference),
}

pub fn failure(error: ramet_image::Error) -> Error {
    let kind = match &error {
        ramet_image::Error::NotFound(_) => ErrorKind::NotFound,
        ramet_image::Error::Reference { .. } | ramet_image::Error::Platform(_) => {
            ErrorKind::Invalid
        }
        _ => ErrorKind::Failed,
    };
    Error::new(kind, error)
}

/// The one spelling that an image is known by, and its source unless it is built in.
fn identify(text: &str) -> Result<(String, Option<Source>)> {
    if text == BUILTIN {
        return Ok((text.into(), None));
    }
    let mut source = text.parse().map_err(failure)?;
    if let Source::Path { path, .. } = &mut source {
        *path = std::path::absolute(&path).map_err(Error::invalid)?.components().collect();
    }
    Ok((source.to_string(), Some(source)))
}

impl Ramet {
    /// An image that was pulled before is taken as it was then. A local one is looked at afresh.
    pub(crate) fn image(&self, text: &str) -> Result<Image> {
        if let (name, Some(Source::Registry(reference))) = identify(text)?
            && let Some(Entry { digest, bytes, defaults, .. }) = self.catalog_entry(&name)?
        {
            return Ok(Image {
                layers: Layers::Remote(reference.at(digest.clone())),
                name,
                digest,
                bytes,
                defaults,
            });
        }
        self.fresh_image(text)
    }

    fn fresh_image(&self, text: &str) -> Result<Image> {
        let (name, Some(source)) = identify(text)? else {
            let stock = self.stock()?;
            let defaults = Defaults { cmd: vec!["sh".into()], ..Default::default() };
            let digest = Digest::of(stock.id().as_bytes());
            return Ok(Image {
                name: BUILTIN.into(),
                digest,
                bytes: 0,
                defaults,
                layers: Layers::Builtin(stock),
            });
        };
        let image = self.open_image(&source)?;
        let ramet_image::Config { env, entrypoint, cmd, working_dir, user } = image.config.clone();
        let [workdir, user] =
            [working_dir, user].map(|text| Some(text).filter(|text| !text.is_empty()));
        let defaults = Defaults { env, entrypoint, cmd, workdir, user };
        let (digest, bytes) = (image.digest.clone(), image.size_estimate().min(*DISK_SIZES.end()));
        Ok(Image { name, digest, bytes, defaults, layers: Layers::Open(image) })
    }

    fn open_image(&self, source: &Source) -> Result<ramet_image::Image> {
        Ok(match source {
            Source::Registry(reference) => {
                let _step = self.progress().step(&format!("looking up {reference}"));
                ramet_image::Image::from_registry(self.registry(reference.clone())?)
                    .map_err(failure)?
            }
            Source::Path { .. } => ramet_image::Image::open(source).map_err(failure)?,
        })
    }

    pub(crate) fn registry(&self, reference: Reference) -> Result<ramet_image::Registry> {
        if self.config().offline {
            let message =
                format_args!("{reference} was not pulled, and the `offline` setting is on");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        crate::local::spawn::forbid_fork();
        Ok(ramet_image::Registry::new(reference, ramet_image::docker_credentials))
    }

    /// Gives `apply` each layer in turn, as a tar stream.
    pub(crate) fn for_each_layer(
        &self,
        image: &Image,
        mut apply: impl FnMut(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let opened;
        let source = match &image.layers {
            Layers::Builtin(stock) => {
                return apply(&mut &stock.builtin_layer().map_err(Error::failed)?[..]);
            }
            Layers::Open(source) => source,
            Layers::Remote(reference) => {
                opened = ramet_image::Image::from_registry(self.registry(reference.clone())?)
                    .map_err(failure)?;
                &opened
            }
        };
        let total = source.layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add);
        let done = AtomicU64::new(0);
        let advance = |count| {
            self.progress().advance(done.fetch_add(count, Ordering::Relaxed) + count, total)
        };
        source
            .layers
            .iter()
            .try_for_each(|layer| apply(&mut source.read_layer(layer, advance).map_err(failure)?))
    }
}

/// What the names of all that is made from an image begin with, so that they can be removed with it.
fn family(digest: &Digest) -> String {
    format!("image-{}", &digest.hex()[..24])
}

impl Image {
    /// The name for a disk or a template that is made from it.
    pub fn product(&self, key: impl std::fmt::Debug) -> Name {
        Name::internal(&family(&self.digest), (&self.digest, key))
    }

    pub fn disk_pages(&self, size: Option<u64>) -> u64 {
        let roomy = self.bytes.next_multiple_of(GIB) + SPARE_DISK;
        size.unwrap_or(roomy.min(*DISK_SIZES.end())) / PAGE
    }

    pub fn linux(&self, disk_pages: u64) -> Linux {
        let (image, defaults) = (self.name.clone(), self.defaults.clone());
        Linux { image, defaults, disk_pages, protocol: ramet_protocol::VERSION }
    }
}
