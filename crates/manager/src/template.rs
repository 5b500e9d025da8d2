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
use crate::local::{BootFiles, Folder, Linux, NewVm};
use crate::{Error, ErrorKind, Name, Ramet, RestoreOptions, Result, Shape, Throwaway};

/// A guest fills whatever RAM it has with cached pages, so this is what bounds an import's memory.
/// Debian's cloud kernel needs 70 MiB to boot, and gives back half of that.
const UNPACKER_MEMORY: u64 = 76 << 20;

impl Ramet {
    /// The snapshot that [`Self::run`] takes for `image` in this shape. It is built on first use.
    pub fn template(&self, image: &str, shape: &Shape) -> Result<Name> {
        shape.check()?;
        self.template_of(&self.image(image)?, shape)
    }

    /// Gives `start` what [`Self::template`] would return, without first checking a template that
    /// is likely to be there. The outer error is the image's, and the inner one is from `start`,
    /// or says that `shape` or `options` will never do.
    pub fn with_template<T>(
        &self,
        image: &str,
        shape: &Shape,
        options: &RestoreOptions,
        start: impl Fn(&Name) -> Result<T>,
    ) -> Result<Result<T>> {
        if let Err(refusal) = shape.check().and_then(|()| options.check(shape.vcpus()?)) {
            return Ok(Err(refusal));
        }
        let image = self.image(image)?;
        if self.is_remembered(&image)? {
            let name = self.template_name(&image, shape)?;
            match start(&name) {
                // Another caller may have built it since, so asking again would not tell.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(_) if !self.host().can_restore(name)? => {}
                started => return Ok(started),
            }
        }
        Ok(start(&self.template_of(&image, shape)?))
    }

    fn template_name(&self, image: &Image, shape: &Shape) -> Result<Name> {
        let hardware = (shape.vcpus()?, shape.layout()?, image.disk_pages(shape.disk));
        Ok(image.product((self.stock()?.id(), hardware)))
    }

    pub(crate) fn template_of(&self, image: &Image, shape: &Shape) -> Result<Name> {
        let name = self.template_name(image, shape)?;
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
                let linux = Linux { defaults: Default::default(), ..linux };
                let vm = self.boot_unpacker(&blank, &linux, boot)?;
                self.for_each_layer(image, |layer| self.apply_layer(vm.name(), layer))?;
                self.host().seal_disk(vm.name().clone(), name.clone())
            },
        )?;
        // An image that the name stands for already is kept until this one is known to work.
        self.remember_if_new(image)?;
        Ok(name)
    }

    /// A kernel that is not ours, or that is too large for a small VM, gets the default one.
    fn boot_unpacker(&self, blank: &Name, linux: &Linux, boot: &BootFiles) -> Result<Throwaway> {
        let with = |memory| {
            let (name, shape) = (Name::generate("unpack"), Shape { memory, ..Default::default() });
            let new = Self::linux_vm_on(name, blank.clone(), linux.clone(), &shape, boot.clone());
            self.boot_throwaway(new?)
        };
        if boot.stock { with(Some(UNPACKER_MEMORY)).or_else(|_| with(None)) } else { with(None) }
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
