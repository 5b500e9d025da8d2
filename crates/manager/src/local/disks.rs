//! The disks that images are unpacked onto, once for all their VMs.

use std::io::Read;

use ramet_devices::Disk;
use ramet_snapshot::{Section, Sections};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::Local;
use super::store::{Folder, Layers, Staging, write_manifest};
use super::vm::OVERLAY;
use crate::error::Context;
use crate::{Error, Name, Result};

/// The disk that VMs of one image boot from.
#[derive(Serialize, Deserialize)]
struct ImageDisk(Layers);

impl Section for ImageDisk {
    const KIND: &'static str = "image-disk";
    const VERSION: u32 = 1;
}

impl Local {
    /// Its layers stay for as long as the folder is held.
    pub(super) fn open_disk(&self, name: &Name) -> Result<(Folder, Layers)> {
        let (folder, sections) = self.disks.open(name)?;
        Ok((folder, sections.get::<ImageDisk>().cannot("use the image's disk")?.0))
    }

    /// Removes the disks and templates whose names were made with this `kind`.
    pub fn remove_family(&self, kind: String) -> Result<()> {
        for shelf in [&self.snapshots, &self.disks] {
            let names = shelf
                .names()?
                .into_iter()
                .filter(|name| name.as_str().starts_with(&format!("_{kind}-")));
            super::survey::still_there(names.map(|name| shelf.remove(&name)))?;
        }
        Ok(())
    }

    pub fn has_disk(&self, name: Name) -> Result<bool> {
        Ok(self.disks.contains(&name))
    }

    /// Makes an image disk from a page stream.
    pub fn put_disk(&self, name: Name, pages: u64, input: &mut dyn Read) -> Result<()> {
        self.publish_disk(Staging::new(&self.config.home)?, Layers::default(), &name, pages, input)
    }

    /// Shuts a VM down, and makes an image disk of what it leaves.
    pub fn seal_disk(&self, vm: Name, name: Name) -> Result<()> {
        let vm = self.lock(&vm)?;
        let pages = vm.record.spec.linux.as_ref().map_or(0, |linux| linux.disk_pages);
        if !super::lifecycle::shut_down(&vm, super::vm::PATIENCE * 10)? {
            return Err(Error::failed("the VM that unpacked the image did not shut down"));
        }
        let (staging, layers) = (Staging::new(&self.config.home)?, vm.record.disk.clone());
        layers.link(&vm.folder, &staging.0)?;
        let overlay = vm.folder.writable(OVERLAY, OFlags::empty()).cannot("open the disk")?;
        let mut disk =
            Disk::open(Default::default(), overlay, pages, false).cannot("open the disk")?;
        let (mut reader, writer) = std::io::pipe().cannot("make a pipe")?;
        std::thread::scope(|scope| {
            // If this fails, the stream is cut short, which the reader reports.
            scope.spawn(move || disk.capture(false, std::io::BufWriter::new(writer)));
            let published = self.publish_disk(staging, layers, &name, pages, &mut reader);
            drop(reader);
            published
        })
    }

    fn publish_disk(
        &self,
        staging: Staging,
        mut layers: Layers,
        name: &Name,
        pages: u64,
        input: &mut dyn Read,
    ) -> Result<()> {
        layers.add_changes(&staging.0, pages, std::io::BufReader::new(input))?;
        let mut sections = Sections::default();
        sections.put(&ImageDisk(layers));
        write_manifest(&staging.0, &sections)?;
        self.disks.publish(&staging, name, true)
    }
}
