//! A snapshot layer by layer, for registries: what two snapshots share is sent and stored once.

use std::io::{BufReader, BufWriter, Read, Write};

use ramet_snapshot::stream::PageWriter;

use super::Local;
use super::archive::{Import, read_state, write_state};
use super::store::{Layers, Pages};
use crate::error::Context;
use crate::name::Id;
use crate::{Error, Name, Result, SnapshotInfo};

impl Local {
    pub fn export_state(&self, name: Name, output: &mut dyn Write) -> Result<()> {
        write_state(&self.snapshot(&name)?.state, output).cannot(format_args!("export {name}"))
    }

    /// Writes one layer as a page stream.
    pub fn export_layer(&self, name: Name, layer: Id, output: &mut dyn Write) -> Result<()> {
        let chain = Layers(vec![layer]).open(&self.snapshot(&name)?.folder)?;
        let mut output = BufWriter::new(output);
        let mut write = || -> ramet_snapshot::Result<()> {
            // A digest would vouch for whatever damage it covered.
            chain.layers()[0].verify()?;
            let mut stream = PageWriter::new(&mut output);
            stream.copy_chain(&chain, chain.layers()[0].pages())?;
            stream.finish()?;
            Ok(output.flush()?)
        };
        write().cannot(format_args!("export {name}"))
    }

    /// For each of `layers`, a snapshot that has it.
    pub fn find_layers(&self, layers: Vec<Id>) -> Result<Vec<Option<Name>>> {
        let mut holders = vec![None; layers.len()];
        for name in self.snapshots.names()? {
            let pages = self.snapshot(&name).map(|snapshot| snapshot.manifest.pages);
            let Ok(Pages { ram, disk }) = pages else { continue };
            for (layer, holder) in layers.iter().zip(&mut holders) {
                if ram.0.contains(layer) || disk.0.contains(layer) {
                    *holder = Some(name.clone());
                }
            }
        }
        Ok(holders)
    }

    /// `layers` are those of RAM and then of the disk, each with the snapshot to take it from, if any.
    /// `input` holds the state, and then for each other layer its page stream followed by `seal`.
    /// The caller writes that once it has checked the layer, and no layer's author can know it.
    pub fn import_layers(
        &self,
        name: Name,
        replace: bool,
        layers: Vec<(Id, Option<Name>)>,
        seal: Id,
        input: &mut dyn Read,
    ) -> Result<SnapshotInfo> {
        let mut input = BufReader::new(input);
        let import =
            self.begin_import(read_state(&mut input).cannot("read the snapshot's state")?)?;
        let (Import { staging, manifest, .. }, spec) = (&import, &import.manifest.spec);
        let (mut pages, mut stored_bytes) = (Pages::default(), 0);
        for (index, (id, holder)) in layers.into_iter().enumerate() {
            let (chain, size) = match &spec.linux {
                Some(linux) if index >= manifest.pages.ram.0.len() => {
                    (&mut pages.disk, linux.disk_pages)
                }
                _ => (&mut pages.ram, spec.layout.pages()),
            };
            if let Some(holder) = holder {
                Layers(vec![id]).link(&self.snapshot(&holder)?.folder, &staging.0)?;
                chain.0.push(id);
                continue;
            }
            stored_bytes += chain.add_changes_as(id, &staging.0, size, &mut input)?;
            let mut found = [0; 16];
            if input.read_exact(&mut found).is_err() || found != seal.0 {
                return Err(Error::invalid("a layer of the snapshot goes on after its last page"));
            }
        }
        self.finish_import(import, pages, stored_bytes, name, replace)
    }
}
