//! Snapshots in an OCI registry: the state is the manifest's configuration, and each layer a blob.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use ramet_core::{Advice, Context, Error, Id, Name, Result};
use ramet_image::{Descriptor, Digest, Reference, Registry};
use ramet_node::SnapshotInfo;
use ramet_store::archive::{Export, Import, read_state};
use ramet_store::{IfTaken, Manifest};

use crate::copy::{copy_in_chunks, is_hang_up};
use crate::environment::Environment;
use crate::image::{image_error, open_registry};
use crate::progress::Progress;

const STATE_TYPE: &str = "application/vnd.ramet.snapshot.state.v1";
const LAYER_TYPE: &str = "application/vnd.ramet.snapshot.layer.v1+zstd";
const COMPRESSION_LEVEL: i32 = 1;
const MAX_STATE_BLOB: u64 = 2 * ramet_snapshot::Sections::MAX_BYTES as u64;

/// What [`Ramet::push`](crate::Ramet::push) did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pushed {
    /// The reference, pinned to the digest of the manifest.
    pub reference: String,
    /// What the registry did not have yet.
    pub sent_bytes: u64,
}

pub fn push(env: &Environment, snapshot: &Name, reference: &str) -> Result<Pushed> {
    let reference: Reference = reference.parse().map_err(image_error)?;
    let registry = open_registry(env, reference.clone())?.for_pushing();
    let mut uploader = Uploader { registry: &registry, progress: &env.progress, sent_bytes: 0 };
    let mut state = env.scratch_file()?;
    env.host.export(snapshot, Export::State, &mut state)?;
    state.rewind().cannot("read a scratch file")?;
    let pages = manifest_in(&state)?.pages;
    let config = uploader.upload(STATE_TYPE, &state)?;

    let ids = [pages.ram.0, pages.disk.0].concat();
    let mut layers = Vec::new();
    for (number, id) in (1..).zip(&ids) {
        let _step = env.progress.step(&format!("pushing layer {number} of {}", ids.len()));
        // One thread and one level give the same bytes every time, so a registry recognizes them.
        let blob = zstd::Encoder::new(env.scratch_file()?, COMPRESSION_LEVEL);
        let mut blob = blob.cannot("compress a layer")?;
        env.host.export(snapshot, Export::Layer(*id), &mut blob)?;
        layers.push(uploader.upload(LAYER_TYPE, &blob.finish().cannot("compress a layer")?)?);
    }
    let digest = registry.push_manifest(&ramet_image::Manifest { config, layers });
    let reference = reference.at(digest.map_err(image_error)?).to_string();
    Ok(Pushed { reference, sent_bytes: uploader.sent_bytes })
}

struct Uploader<'a> {
    registry: &'a Registry,
    progress: &'a Progress,
    sent_bytes: u64,
}

impl Uploader<'_> {
    /// Sends `file` as a blob, unless the registry has it.
    fn upload(&mut self, media_type: &str, file: &File) -> Result<Descriptor> {
        let from_start = || (&*file).rewind().map(|()| file);
        let (digest, size) =
            from_start().and_then(Digest::of_stream).cannot("read a scratch file")?;
        let blob = Descriptor {
            media_type: media_type.into(),
            digest,
            size,
            annotations: Default::default(),
        };
        if !self.registry.has_blob(&blob.digest).map_err(image_error)? {
            let content = || Ok(self.progress.meter(from_start()?, size));
            self.registry.push_blob(&blob, content).map_err(image_error)?;
            self.sent_bytes += size;
        }
        Ok(blob)
    }
}

pub fn pull(
    env: &Environment,
    reference: &str,
    snapshot: &Name,
    if_taken: IfTaken,
) -> Result<SnapshotInfo> {
    let registry = open_registry(env, reference.parse().map_err(image_error)?)?;
    let ramet_image::Manifest { config, layers } = registry.manifest().map_err(image_error)?;
    if config.media_type != STATE_TYPE || config.size > MAX_STATE_BLOB {
        let refusal = Error::invalid(format_args!("{reference} is not a Ramet snapshot"));
        return Err(refusal.advise(Advice::PullAsImage));
    }
    let mut state = Vec::new();
    let mut blob = registry.blob(&config).map_err(image_error)?;
    blob.read_to_end(&mut state).cannot(format_args!("pull {reference}"))?;
    drop(blob);
    let ids = layer_ids(&manifest_in(&state[..])?, &layers)?;
    let holders = env.host.plan_import(snapshot, if_taken, ids.clone())?;
    let wanted = layers.iter().zip(&holders).filter(|(_, holder)| holder.is_none());
    let wanted: Vec<_> = wanted.map(|(blob, _)| blob).collect();

    let seal = Id::random();
    let (mut reader, mut writer) = io::pipe().cannot("make a pipe")?;
    let fetch = move || -> io::Result<()> {
        writer.write_all(&state)?;
        for (number, blob) in (1..).zip(&wanted) {
            let _step = env.progress.step(&format!("pulling layer {number} of {}", wanted.len()));
            let content = registry.blob(blob).map_err(io::Error::other)?;
            let mut pages = zstd::Decoder::new(env.progress.meter(content, blob.size))?;
            copy_in_chunks(&mut pages, &mut writer)?;
            writer.write_all(&seal.0)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let fetcher = scope.spawn(fetch);
        let form = Import::Layers { layers: ids.into_iter().zip(holders).collect(), seal };
        let imported = env.host.import(snapshot, if_taken, form, &mut reader);
        drop(reader);
        match fetcher.join().expect("fetching does not panic") {
            Err(error) if !is_hang_up(&error) => {
                Err(error).cannot(format_args!("pull {reference}"))
            }
            _ => imported,
        }
    })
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
    let disk_pages = manifest.spec.linux().map(|linux| linux.disk_pages);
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
