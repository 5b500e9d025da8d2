//! Snapshots on their way to and from other hosts.
//!
//! An archive is one zstd stream: the state, RAM's pages, and the disk's pages. For a registry a
//! snapshot goes layer by layer instead, so that what two snapshots share is sent and stored once.

use std::io::{self, BufReader, BufWriter, Read, Write};

use ramet_core::{Id, Name};
use ramet_hypervisor::kvm::{self, HostCpu};
use ramet_memory::COPY_BUDGET;
use ramet_snapshot::Sections;
use ramet_snapshot::stream::PageWriter;
use serde::{Deserialize, Serialize};

use crate::collection::IfTaken;
use crate::error::{Context, Error, Result};
use crate::layers::{LayerFiles, Layers, Pages};
use crate::manifest::Manifest;
use crate::snapshot::Snapshot;
use crate::staging::Staging;
use crate::store::Store;

const MAGIC: [u8; 8] = *b"RAMETARC";
const VERSION: u32 = 1;
const COMPRESSION_LEVEL: i32 = 1;
const MAX_COMPRESSION_THREADS: usize = 8;

/// What to write out of a snapshot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Export {
    Archive,
    /// Only what [`read_state`] reads.
    State,
    /// One layer, as a page stream.
    Layer(Id),
}

/// The form in which a snapshot comes in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Import {
    Archive,
    /// The state, and then for each layer that has no holder, its page stream followed by `seal`.
    /// The caller writes that once it has checked the layer, and no layer's author can know it.
    Layers {
        /// Those of RAM and then of the disk, each with a snapshot here that has it, if any.
        layers: Vec<(Id, Option<Name>)>,
        seal: Id,
    },
}

/// Every page is checked as it is read, so an export never vouches for damage.
pub fn export(store: &Store, name: &Name, what: Export, output: &mut dyn Write) -> Result<()> {
    let snapshot = store.snapshot(name)?;
    let Snapshot { manifest: Manifest { pages, spec, .. }, state, .. } = &snapshot;
    let mut chains = Vec::new();
    match what {
        Export::State => {}
        Export::Layer(id) => {
            let chain = snapshot.layers().chain(&Layers(vec![id]))?;
            chains.push((chain.layers()[0].pages(), chain));
        }
        Export::Archive => {
            chains.push((spec.layout.pages(), snapshot.layers().chain(&pages.ram)?));
            if let Some(linux) = spec.linux() {
                chains.push((linux.disk_pages, snapshot.layers().chain(&pages.disk)?));
            }
        }
    }
    let state = state.clone();
    // A slow reader must not hold up the snapshot's removal.
    drop(snapshot);

    let write_pages = |mut to: &mut dyn Write| -> ramet_snapshot::Result<()> {
        for (pages, chain) in &chains {
            let mut stream = PageWriter::new(&mut to);
            stream.copy_chain(chain, *pages)?;
            stream.finish()?;
        }
        Ok(())
    };
    let mut write = || -> ramet_snapshot::Result<()> {
        match what {
            Export::State => write_state(&state, output),
            Export::Layer(_) => {
                let mut output = BufWriter::new(&mut *output);
                write_pages(&mut output)?;
                Ok(output.flush()?)
            }
            Export::Archive => {
                let mut archive = compressor(&mut *output)?;
                write_state(&state, &mut archive)?;
                write_pages(&mut archive)?;
                Ok(archive.finish()?.flush()?)
            }
        }
    };
    write().cannot(format_args!("export {name}"))
}

fn compressor<W: Write>(output: W) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(output, COMPRESSION_LEVEL)?;
    encoder.include_checksum(true)?;
    let threads = std::thread::available_parallelism()?.get().min(MAX_COMPRESSION_THREADS);
    encoder.multithread(threads.try_into().unwrap_or(1))?;
    Ok(encoder)
}

/// Publishes the snapshot in `input`, unless a host like `here` cannot run it.
pub fn import(
    store: &Store,
    here: &HostCpu,
    name: &Name,
    if_taken: IfTaken,
    form: Import,
    input: &mut dyn Read,
) -> Result<()> {
    store.snapshots.check_name(name, if_taken)?;
    let (input, action): (Box<dyn Read>, _) = match form {
        Import::Archive => {
            (Box::new(zstd::Decoder::new(input).cannot("read the archive")?), "read the archive")
        }
        Import::Layers { .. } => (Box::new(input), "read the snapshot's state"),
    };
    let mut input = BufReader::new(input);
    let state = read_state(&mut input).cannot(action)?;
    let claimed = Manifest::from_sections(&state)?;
    claimed.check_runs_on(here, &state)?;
    kvm::check_sections(&state)
        .map_err(|why| Error::Invalid(format!("cannot use the snapshot: {why}")))?;

    let staging = store.temporary.stage()?;
    let mut pages = Pages::default();
    let stored_bytes = match form {
        Import::Archive => {
            let folder = store.layers_in(&staging.folder);
            let stored = folder.add_changes(&mut pages, &claimed.spec, &mut input)?;
            // Reading to the end is what checks the checksum over every page.
            if input.read(&mut [0]).cannot(action)? != 0 {
                return Err(Error::Invalid("the archive goes on after its last page".into()));
            }
            stored
        }
        Import::Layers { layers, seal } => {
            receive_layers(store, &staging, &claimed, &mut pages, layers, seal, &mut input)?
        }
    };

    // With the id that it claims, it could pass for the snapshot of a running VM.
    let mut manifest = Manifest { id: Id::random(), parent: None, pages, stored_bytes, ..claimed };
    // Page merging would let its guest time what other VMs hold.
    manifest.spec.layout.unmerge();
    store.complete_snapshot(&staging, manifest, state, COPY_BUDGET)?;
    store.snapshots.publish(&staging, name, if_taken)
}

/// Returns how many bytes the new layers store.
fn receive_layers(
    store: &Store,
    staging: &Staging,
    claimed: &Manifest,
    pages: &mut Pages,
    layers: Vec<(Id, Option<Name>)>,
    seal: Id,
    input: &mut impl Read,
) -> Result<u64> {
    let mut stored_bytes = 0;
    for (position, (id, holder)) in layers.into_iter().enumerate() {
        let (chain, size) = match claimed.spec.linux() {
            Some(linux) if position >= claimed.pages.ram.0.len() => {
                (&mut pages.disk, linux.disk_pages)
            }
            _ => (&mut pages.ram, claimed.spec.layout.pages()),
        };
        if let Some(holder) = holder {
            staging
                .folder
                .link_layers(&store.snapshot(&holder)?.folder, Layers(vec![id]).file_names())?;
            chain.0.push(id);
            continue;
        }
        stored_bytes += store.layers_in(&staging.folder).add_layer(chain, id, size, &mut *input)?;
        let mut found = [0; 16];
        if input.read_exact(&mut found).is_err() || found != seal.0 {
            let why = "a layer of the snapshot goes on after its last page";
            return Err(Error::Invalid(why.into()));
        }
    }
    Ok(stored_bytes)
}

/// For each of `layers`, a snapshot that has a sound copy of it.
pub fn find_holders(store: &Store, layers: &[Id]) -> Result<Vec<Option<Name>>> {
    let mut holders = vec![None; layers.len()];
    for name in store.snapshots.names()? {
        let Ok(snapshot) = store.snapshot(&name) else { continue };
        let Pages { ram, disk } = &snapshot.manifest.pages;
        for (id, holder) in layers.iter().zip(&mut holders) {
            // Pulling again is how a user replaces a damaged snapshot.
            let is_sound = || snapshot.layers().check_whole(*id).is_ok();
            if holder.is_none() && (ram.0.contains(id) || disk.0.contains(id)) && is_sound() {
                *holder = Some(name.clone());
            }
        }
    }
    Ok(holders)
}

fn write_state(state: &Sections, to: &mut dyn Write) -> ramet_snapshot::Result<()> {
    let state = state.to_bytes()?;
    let length = state.len() as u64;
    Ok(to
        .write_all(&[&MAGIC[..], &VERSION.to_le_bytes(), &length.to_le_bytes(), &state].concat())?)
}

/// Reads the start of an archive, once that is decompressed.
pub fn read_state(archive: &mut impl Read) -> ramet_snapshot::Result<Sections> {
    let foreign =
        |error: io::Error| io::Error::other(format!("it is not a Ramet archive ({error})"));
    let mut magic = [0; 8];
    let mut version = [0; 4];
    let mut length = [0; 8];
    for field in [&mut magic[..], &mut version, &mut length] {
        archive.read_exact(field).map_err(foreign)?;
    }
    if magic != MAGIC {
        return Err(foreign(io::ErrorKind::InvalidData.into()).into());
    }
    let found = u32::from_le_bytes(version);
    if found != VERSION {
        return Err(ramet_snapshot::Error::Version { what: "the archive", found, known: VERSION });
    }
    let length = u64::from_le_bytes(length);
    if length > Sections::MAX_BYTES as u64 {
        return Err(io::Error::other("its state is past the 16 MiB limit").into());
    }
    let mut bytes = Vec::new();
    archive.take(length).read_to_end(&mut bytes)?;
    Sections::from_bytes(&bytes)
}
