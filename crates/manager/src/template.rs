//! From an image to a disk, and from that to a template: the snapshot that `run` clones.
//!
//! The guest unpacks the image, so no archive is ever opened on the host, and none of this needs
//! root. The template boots afresh, so that its RAM holds nothing left over from unpacking.

use std::io::{Read, Seek};

use ramet_protocol::service::Exec;
use ramet_snapshot::PAGE;

use crate::copy::{is_hang_up, pour, tool};
use crate::error::Context;
use crate::image::Image;
use crate::local::{BootFiles, Folder, NewVm};
use crate::{Error, Name, Ramet, Result, Shape, Throwaway};

impl Ramet {
    /// The snapshot that [`Self::run`] takes for `image` in this shape. It is built on first use.
    pub fn template(&self, image: &str, shape: &Shape) -> Result<Name> {
        self.template_of(&self.image(image)?, shape)
    }

    pub(crate) fn template_of(&self, image: &Image, shape: &Shape) -> Result<Name> {
        let hardware = (shape.vcpus()?, shape.layout()?, image.disk_pages(shape.disk)?);
        let name = image.product((self.stock()?.id(), hardware));
        self.build_once(
            &name,
            |name| self.host().can_restore(name),
            || {
                let new = self.linux_vm(Name::generate("template"), image, shape, None)?;
                let _step = self.progress().step("booting the template");
                let vm = self.boot_throwaway(new)?;
                // Every clone then finds the way to its first command in memory. What becomes of this
                // one does not matter: an image need not have it.
                self.exec(vm.name(), Exec { argv: vec!["true".into()], ..Default::default() })?
                    .output()?;
                self.host().save(vm.name().clone(), name.clone(), true).map(drop)
            },
        )?;
        self.remember(image)?;
        Ok(name)
    }

    pub(crate) fn image_disk(&self, image: &Image, pages: u64, boot: &BootFiles) -> Result<Name> {
        let name = image.product(pages);
        self.build_once(
            &name,
            |name| self.host().has_disk(name),
            || {
                let (blank, linux) = (self.blank_disk(pages)?, image.linux(pages));
                let _step = self.progress().step(&format!("unpacking {}", image.name));
                let linux = crate::local::Linux { defaults: Default::default(), ..linux };
                let new = Self::linux_vm_on(
                    Name::generate("unpack"),
                    blank,
                    linux,
                    &Shape::default(),
                    boot.clone(),
                )?;
                let vm = self.boot_throwaway(new)?;
                self.for_each_layer(image, |layer| self.apply_layer(vm.name(), layer))?;
                self.host().seal_disk(vm.name().clone(), name.clone())
            },
        )?;
        self.remember(image)?;
        Ok(name)
    }

    fn blank_disk(&self, pages: u64) -> Result<Name> {
        let name = Name::internal("blank", pages);
        self.build_once(
            &name,
            |name| self.host().has_disk(name),
            || {
                let mut stream = self.scratch()?;
                ramet_guest::blank_disk(pages * PAGE, &mut stream).map_err(Error::failed)?;
                stream.rewind().cannot("read the scratch file")?;
                self.host().put_disk(name.clone(), pages, &mut stream)
            },
        )?;
        Ok(name)
    }

    fn apply_layer(&self, vm: &Name, layer: &mut dyn Read) -> Result<()> {
        let applied =
            self.feed(vm, tool(["apply-layer".as_ref()]), |input| match pour(layer, input) {
                // If the tool stopped reading because the layer is corrupt, its digest says so best.
                Err(error) if is_hang_up(&error) => pour(layer, &mut std::io::sink()),
                other => other,
            });
        applied.cannot("unpack a layer of the image")
    }

    fn boot_throwaway(&self, new: NewVm) -> Result<Throwaway> {
        let name = new.name.clone();
        Ok(Throwaway::new(self, name, self.host().boot_throwaway(new)?))
    }

    /// Callers that come at the same time build it once between them.
    fn build_once(
        &self,
        name: &Name,
        exists: impl Fn(Name) -> Result<bool>,
        build: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if exists(name.clone())? {
            return Ok(());
        }
        let _turn = Folder::claim(self.config().home.join("tmp").join(name.as_str()))
            .map(crate::local::Staging)
            .cannot("take a lock")?;
        crate::local::spawn::forbid_fork();
        if exists(name.clone())? { Ok(()) } else { build() }
    }
}
