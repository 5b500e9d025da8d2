//! A snapshot as one stream: zstd around its manifest, its RAM's pages and its disk's pages.

use std::io::{self, BufReader, Read, Write};

use ramet_memory::COPY_BUDGET;
use ramet_snapshot::Sections;
use ramet_snapshot::stream::PageWriter;

use super::Local;
use super::store::{Manifest, Pages, Snapshot, Staging, write_manifest};
use crate::error::Context;
use crate::name::Id;
use crate::{Error, Name, Result, SnapshotInfo};

const MAGIC: [u8; 8] = *b"RAMETARC";
const VERSION: u32 = 1;
const LEVEL: i32 = 1;

/// A snapshot from elsewhere that this host can run, and whose pages are still to come.
pub struct Import {
    pub staging: Staging,
    pub manifest: Manifest,
    state: Sections,
}

impl Local {
    pub fn export(&self, name: Name, output: &mut dyn Write) -> Result<()> {
        let snapshot = self.snapshot(&name)?;
        // The archive's checksums would vouch for whatever damage they covered.
        snapshot.verify(true)?;
        let Snapshot { folder, manifest: Manifest { pages, spec, .. }, state, .. } = snapshot;
        let mut chains = vec![(pages.ram.open(&folder)?, spec.layout.pages())];
        if let Some(linux) = &spec.linux {
            chains.push((pages.disk.open(&folder)?, linux.disk_pages));
        }
        // A slow reader must not hold up the snapshot's removal.
        drop(folder);

        let mut write = || -> ramet_snapshot::Result<()> {
            let mut archive = zstd::Encoder::new(&mut *output, LEVEL)?;
            archive.include_checksum(true)?;
            let threads = std::thread::available_parallelism()?.get().min(8);
            archive.multithread(threads.try_into().unwrap_or(1))?;
            write_state(&state, &mut archive)?;
            for (chain, pages) in &chains {
                let mut stream = PageWriter::new(&mut archive);
                stream.copy_chain(chain, *pages)?;
                stream.finish()?;
            }
            Ok(archive.finish()?.flush()?)
        };
        write().cannot(format_args!("export {name}"))
    }

    pub fn import(&self, name: Name, replace: bool, input: &mut dyn Read) -> Result<SnapshotInfo> {
        self.check_snapshot_name(name.clone(), replace)?;
        let mut archive = BufReader::new(zstd::Decoder::new(input).cannot("read the archive")?);
        let import = self.begin_import(read_state(&mut archive).cannot("read the archive")?)?;
        let mut pages = Pages::default();
        let stored_bytes =
            pages.add_changes(&import.staging.0, &import.manifest.spec, &mut archive)?;
        // Reading to the end is what checks the checksum over every page.
        if archive.read(&mut [0]).cannot("read the archive")? != 0 {
            return Err(Error::invalid("the archive goes on after its last page"));
        }
        self.finish_import(import, pages, stored_bytes, name, replace)
    }

    pub(super) fn begin_import(&self, state: Sections) -> Result<Import> {
        let manifest = Manifest::from_sections(&state)?;
        manifest.check_runs_on(&self.facts()?.platform)?;
        Ok(Import { staging: Staging::new(&self.config.home)?, state, manifest })
    }

    /// `pages` are the layers that have been put into its folder.
    pub(super) fn finish_import(
        &self,
        Import { staging, mut state, manifest }: Import,
        pages: Pages,
        stored_bytes: u64,
        name: Name,
        replace: bool,
    ) -> Result<SnapshotInfo> {
        // With the id that it claims, it could pass for the origin of a running VM.
        let mut manifest =
            Manifest { id: Id::random(), parent: None, pages, stored_bytes, ..manifest };
        // Merging would let its guest time what other VMs hold.
        manifest.spec.layout.unmerge();
        manifest.plan(&staging.0, COPY_BUDGET)?;
        state.put(&manifest);
        write_manifest(&staging.0, &state)?;
        self.snapshots.publish(&staging, &name, replace)?;
        self.inspect_snapshot(name)
    }
}

pub fn write_state(state: &Sections, to: &mut dyn Write) -> ramet_snapshot::Result<()> {
    let state = state.to_bytes()?;
    Ok(to.write_all(
        &[&MAGIC[..], &VERSION.to_le_bytes(), &(state.len() as u64).to_le_bytes(), &state].concat(),
    )?)
}

pub fn read_state(archive: &mut impl Read) -> ramet_snapshot::Result<Sections> {
    let (mut magic, mut version, mut length) = ([0; 8], [0; 4], [0; 8]);
    let foreign =
        |error: io::Error| io::Error::other(format!("it is not a Ramet archive ({error})"));
    [&mut magic[..], &mut version, &mut length]
        .into_iter()
        .try_for_each(|field| archive.read_exact(field))
        .map_err(foreign)?;
    if magic != MAGIC {
        return Err(foreign(io::ErrorKind::InvalidData.into()).into());
    }
    let found = u32::from_le_bytes(version);
    if found != VERSION {
        return Err(ramet_snapshot::Error::Version { what: "the archive", found, known: VERSION });
    }
    let (length, mut bytes) = (u64::from_le_bytes(length), Vec::new());
    if length > Sections::MAX_BYTES as u64 {
        return Err(io::Error::other("its state is past the 16 MiB limit").into());
    }
    archive.take(length).read_to_end(&mut bytes)?;
    Sections::from_bytes(&bytes)
}
