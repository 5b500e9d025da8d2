//! One image: its layers, and what it says about commands.

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};

use ramet_core::{Error, ErrorKind, Name, Result};
use ramet_image::{Digest, Reference, Registry, Source};
use ramet_protocol::control::Defaults;
use ramet_snapshot::PAGE;
use ramet_store::sweep::IMAGE_KIND_PREFIX;
use ramet_store::{DISK_SIZES, Linux};

use crate::environment::Environment;

const BUILTIN: &str = "builtin";
const GIB: u64 = 1 << 30;
const SPARE_DISK: u64 = 8 * GIB;

pub struct Image {
    pub name: String,
    /// Changes whenever its contents do.
    pub digest: Digest,
    /// About how much room it takes once it is unpacked.
    pub(super) bytes: u64,
    pub(super) defaults: Defaults,
    pub(super) layers: ImageLayers,
}

pub(super) enum ImageLayers {
    Builtin(ramet_guest::GuestAssets),
    Open(Box<ramet_image::Image>),
    /// In a registry, which is asked only if they are needed.
    Remote(Reference),
}

impl Image {
    /// What `text` names at this moment, whatever it named before.
    pub fn fetch(env: &Environment, text: &str) -> Result<Self> {
        let (name, Some(source)) = identify(text)? else {
            let assets = env.guest_assets()?;
            return Ok(Self {
                name: BUILTIN.into(),
                digest: Digest::of(assets.id().as_bytes()),
                bytes: 0,
                defaults: Defaults { cmd: vec!["sh".into()], ..Default::default() },
                layers: ImageLayers::Builtin(assets),
            });
        };
        let image = match &source {
            Source::Registry(reference) => {
                let _step = env.progress.step(&format!("looking up {reference}"));
                open_in_registry(env, reference)?
            }
            Source::Path { .. } => ramet_image::Image::open(&source).map_err(image_error)?,
        };
        let ramet_image::Config { env, entrypoint, cmd, working_dir, user } = image.config.clone();
        let if_given = |text: String| Some(text).filter(|text| !text.is_empty());
        Ok(Self {
            name,
            digest: image.digest.clone(),
            bytes: image.size_estimate().min(*DISK_SIZES.end()),
            defaults: Defaults {
                env,
                entrypoint,
                cmd,
                workdir: if_given(working_dir),
                user: if_given(user),
            },
            layers: ImageLayers::Open(Box::new(image)),
        })
    }

    /// Gives `apply` each layer in turn, as a tar stream.
    pub fn for_each_layer(
        &self,
        env: &Environment,
        mut apply: impl FnMut(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let opened;
        let image = match &self.layers {
            ImageLayers::Builtin(assets) => {
                let layer = assets.builtin_layer();
                let layer = layer.map_err(|error| Error::from_source(ErrorKind::Failed, error))?;
                return apply(&mut &layer[..]);
            }
            ImageLayers::Open(image) => image,
            ImageLayers::Remote(reference) => {
                opened = open_in_registry(env, reference)?;
                &opened
            }
        };
        let total = image.layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add);
        let done = AtomicU64::new(0);
        let advance =
            |count| env.progress.advance(done.fetch_add(count, Ordering::Relaxed) + count, total);
        for layer in &image.layers {
            apply(&mut image.read_layer(layer, advance).map_err(image_error)?)?;
        }
        Ok(())
    }

    /// The name of its disk of this size. Disks that are stored are found by it, so the text that is
    /// hashed must stay as it is.
    pub fn disk_name(&self, pages: u64) -> Name {
        Name::internal(
            &product_kind(&self.digest),
            format!("(Digest(\"{}\"), {pages})", self.digest),
        )
    }

    /// The name of its template for the kernel and the hardware that `key` describes.
    pub fn template_name(&self, key: &str) -> Name {
        Name::internal(&product_kind(&self.digest), format!("{} {key}", self.digest))
    }

    pub fn disk_pages(&self, size: Option<u64>) -> u64 {
        let roomy = self.bytes.next_multiple_of(GIB) + SPARE_DISK;
        size.unwrap_or(roomy.min(*DISK_SIZES.end())) / PAGE
    }

    pub fn linux(&self, disk_pages: u64) -> Linux {
        Linux {
            image: self.name.clone(),
            defaults: self.defaults.clone(),
            disk_pages,
            protocol: ramet_protocol::VERSION,
        }
    }
}

/// The kind in the names of all that is made from an image, so that they can be removed with it.
pub(super) fn product_kind(digest: &Digest) -> String {
    format!("{IMAGE_KIND_PREFIX}{}", &digest.hex()[..24])
}

/// The one spelling that an image is known by, and its source unless it is built in.
pub(super) fn identify(text: &str) -> Result<(String, Option<Source>)> {
    if text == BUILTIN {
        return Ok((text.into(), None));
    }
    let mut source = text.parse().map_err(image_error)?;
    if let Source::Path { path, .. } = &mut source {
        *path = std::path::absolute(&path).map_err(Error::invalid)?.components().collect();
    }
    Ok((source.to_string(), Some(source)))
}

pub fn open_registry(env: &Environment, reference: Reference) -> Result<Registry> {
    if env.config.offline {
        let message = format_args!("{reference} was not pulled, and the `offline` setting is on");
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    Ok(Registry::new(reference, ramet_image::docker_credentials))
}

fn open_in_registry(env: &Environment, reference: &Reference) -> Result<ramet_image::Image> {
    ramet_image::Image::from_registry(open_registry(env, reference.clone())?).map_err(image_error)
}

pub fn image_error(error: ramet_image::Error) -> Error {
    let kind = match &error {
        ramet_image::Error::NotFound(_) => ErrorKind::NotFound,
        ramet_image::Error::Reference { .. } | ramet_image::Error::Platform(_) => {
            ErrorKind::Invalid
        }
        _ => ErrorKind::Failed,
    };
    Error::from_source(kind, error)
}
