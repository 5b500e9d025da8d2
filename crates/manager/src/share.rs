//! Snapshots in an OCI registry: the state is the manifest's configuration, and each layer a blob.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use ramet_image::{Descriptor, Digest, Registry};

use crate::copy::{is_hang_up, pour};
use crate::error::Context;
use crate::image::failure;
use crate::local::{Folder, Manifest, read_state};
use crate::name::Id;
use crate::{Error, Name, Ramet, Result, SnapshotInfo};

const STATE_TYPE: &str = "application/vnd.ramet.snapshot.state.v1";
const LAYER_TYPE: &str = "application/vnd.ramet.snapshot.layer.v1+zstd";
const LEVEL: i32 = 1;
const MAX_STATE_BLOB: u64 = 2 * ramet_snapshot::Sections::MAX_BYTES as u64;

/// What [`Ramet::push`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pushed {
    /// The reference, pinned to the digest of the manifest.
    pub reference: String,
    /// What the registry did not have yet.
    pub sent_bytes: u64,
}

impl Ramet {
    /// Stores a snapshot in a registry. Layers that the repository has already are not sent.
    pub fn push(&self, snapshot: &Name, reference: &str) -> Result<Pushed> {
        let reference: ramet_image::Reference = reference.parse().map_err(failure)?;
        let registry = self.registry(reference.clone())?;
        let mut sent_bytes = 0;
        let mut state = self.scratch()?;
        self.host().export_state(snapshot.clone(), &mut state)?;
        state.rewind().cannot("read a scratch file")?;
        let pages = manifest_in(&state)?.pages;
        let config = self.push_blob(&registry, STATE_TYPE, &state, &mut sent_bytes)?;

        let ids = [pages.ram.0, pages.disk.0].concat();
        let mut layers = Vec::new();
        for (index, id) in ids.iter().enumerate() {
            let _step =
                self.progress().step(&format!("pushing layer {} of {}", index + 1, ids.len()));
            // One thread and one level give the same bytes every time, so a registry recognizes them.
            let mut blob = zstd::Encoder::new(self.scratch()?, LEVEL).cannot("compress a layer")?;
            self.host().export_layer(snapshot.clone(), *id, &mut blob)?;
            let blob = blob.finish().cannot("compress a layer")?;
            layers.push(self.push_blob(&registry, LAYER_TYPE, &blob, &mut sent_bytes)?);
        }
        let digest =
            registry.push_manifest(&ramet_image::Manifest { config, layers }).map_err(failure)?;
        Ok(Pushed { reference: reference.at(digest).to_string(), sent_bytes })
    }

    fn push_blob(
        &self,
        registry: &Registry,
        media_type: &str,
        file: &File,
        sent: &mut u64,
    ) -> Result<Descriptor> {
        let from_start = || (&*file).rewind().map(|()| file);
        let (digest, size) =
            from_start().and_then(Digest::of_stream).cannot("read a scratch file")?;
        let blob = Descriptor {
            media_type: media_type.into(),
            digest,
            size,
            annotations: Default::default(),
        };
        if !registry.has_blob(&blob.digest).map_err(failure)? {
            registry
                .push_blob(&blob, || Ok(self.progress().meter(from_start()?, size)))
                .map_err(failure)?;
            *sent += size;
        }
        Ok(blob)
    }

    /// Makes a snapshot from one in a registry. Layers that an earlier pull brought are shared, not fetched.
    pub fn pull(&self, reference: &str, snapshot: &Name, replace: bool) -> Result<SnapshotInfo> {
        let registry = self.registry(reference.parse().map_err(failure)?)?;
        self.host().check_snapshot_name(snapshot.clone(), replace)?;
        let ramet_image::Manifest { config, layers } = registry.manifest().map_err(failure)?;
        if config.media_type != STATE_TYPE || config.size > MAX_STATE_BLOB {
            return Err(Error::invalid(format_args!(
                "{reference} is not a Ramet snapshot; for an image, use `ramet image pull`"
            )));
        }
        let mut state = Vec::new();
        registry
            .blob(&config)
            .map_err(failure)?
            .read_to_end(&mut state)
            .cannot(format_args!("pull {reference}"))?;
        let ids = layer_ids(&manifest_in(&state[..])?, &layers)?;
        let holders = self.host().find_layers(ids.clone())?;
        let wanted: Vec<_> = layers
            .iter()
            .zip(&holders)
            .filter(|(_, holder)| holder.is_none())
            .map(|(blob, _)| blob)
            .collect();

        let (seal, (mut reader, mut writer)) = (Id::random(), io::pipe().cannot("make a pipe")?);
        let fetch = move || -> io::Result<()> {
            writer.write_all(&state)?;
            for (index, blob) in wanted.iter().enumerate() {
                let _step = self.progress().step(&format!(
                    "pulling layer {} of {}",
                    index + 1,
                    wanted.len()
                ));
                let content = self
                    .progress()
                    .meter(registry.blob(blob).map_err(io::Error::other)?, blob.size);
                pour(&mut zstd::Decoder::new(content)?, &mut writer)?;
                writer.write_all(&seal.0)?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let fetcher = scope.spawn(fetch);
            let layers = ids.into_iter().zip(holders).collect();
            let imported =
                self.host().import_layers(snapshot.clone(), replace, layers, seal, &mut reader);
            drop(reader);
            match fetcher.join().expect("fetching does not panic") {
                Err(error) if !is_hang_up(&error) => {
                    Err(error).cannot(format_args!("pull {reference}"))
                }
                _ => imported,
            }
        })
    }

    pub(crate) fn scratch(&self) -> Result<File> {
        Folder::open(self.config().home.clone())
            .and_then(|home| home.scratch())
            .cannot("make a scratch file")
    }
}

fn manifest_in(mut state: impl Read) -> Result<Manifest> {
    let manifest =
        Manifest::from_sections(&read_state(&mut state).cannot("read the snapshot's state")?)?;
    if state.read(&mut [0]).cannot("read the snapshot's state")? != 0 {
        return Err(Error::invalid("the snapshot's state goes on after its end"));
    }
    Ok(manifest)
}

/// Names each layer after all that decides its content, so that pulls can share it. The ids that a
/// snapshot claims are not used: with them, its author could pass a layer off as another's.
fn layer_ids(manifest: &Manifest, blobs: &[Descriptor]) -> Result<Vec<Id>> {
    let disk_pages = manifest.spec.linux.as_ref().map(|linux| linux.disk_pages);
    let disk_layers = disk_pages.map_or(0, |_| manifest.pages.disk.0.len());
    let ram_layers = manifest.pages.ram.0.len();
    if blobs.len() != ram_layers + disk_layers {
        return Err(Error::invalid(
            "the snapshot's manifest and its state disagree about its layers",
        ));
    }
    let (ram, disk) = blobs.split_at(ram_layers);
    let chains =
        [("ram", manifest.spec.layout.pages(), ram), ("disk", disk_pages.unwrap_or(0), disk)];
    let ids = chains.into_iter().flat_map(|(kind, pages, blobs)| {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{kind} {pages}").as_bytes());
        blobs.iter().map(move |blob| {
            let mut id = Id([0; 16]);
            hasher.update(format!(" {}", blob.digest).as_bytes()).finalize_xof().fill(&mut id.0);
            id
        })
    });
    Ok(ids.collect())
}
