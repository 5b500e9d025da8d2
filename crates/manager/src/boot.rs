//! Gets together what a VM boots from, and hands it to the host.

use std::cell::RefCell;
use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use ramet_guest::Stock;

use crate::error::Context;
use crate::image::Image;
use crate::local::{BootFiles, Linux, NewVm, Spec};
use crate::{Config, Error, Grants, Guest, HostKind, Name, Progress, Ramet, Result, Shape, VmInfo};

const MAX_BOOT_FILE: u64 = 1 << 30;

/// A panic ends the VM, and so does a reboot. There is no PCI bus and no PIT. Hot-plugged memory
/// comes online by itself, and virtio needs no bounce buffers. Watchdogs take a busy host for a fault.
const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 reboot=t pci=off no_timer_check \
    memhp_default_state=online swiotlb=noforce nowatchdog tsc=nowatchdog audit=0 cryptomgr.notests";

/// QEMU 7.2 leaves garbage in the flags after `cmpxchg16b`, and a fault or an interrupt just then
/// makes it stick. The kernel's allocator can do without the instruction.
const EMULATED_COMMAND_LINE: &str = " clearcpuid=cx16";

impl Ramet {
    /// Boots a new VM. For Linux, this returns once commands can run.
    pub fn boot(
        &self,
        name: &Name,
        guest: &Guest,
        shape: &Shape,
        grants: Grants,
    ) -> Result<VmInfo> {
        shape.check()?;
        let (vcpus, layout) = (shape.vcpus()?, shape.layout()?);
        grants.cpu.policy(vcpus)?;
        let new = match guest {
            Guest::Bare { kernel, initrd, cmdline } => {
                let kernel = self.store_kernel(kernel)?;
                let initrd = initrd.as_deref().map(|path| self.store(&read(path)?)).transpose()?;
                let boot = BootFiles { kernel, initrd, cmdline: cmdline.clone(), stock: false };
                let spec = Spec { vcpus, layout, boot, linux: None };
                NewVm { name: name.clone(), spec, disk: None, grants }
            }
            Guest::Linux { image, kernel } => {
                let kernel = kernel.as_deref().map(|path| self.store_kernel(path)).transpose()?;
                let image = self.image(image)?;
                let mut new = self.linux_vm(name.clone(), &image, shape, kernel)?;
                self.remember(&image)?;
                new.grants = grants;
                new
            }
        };
        let _step = self.progress().step("booting");
        Ok(self.wire_up_new(vec![self.host().boot(new)?])?.remove(0))
    }

    /// Boots a stopped VM from its disk. `grants` replace those that it had.
    pub fn start(&self, vm: &Name, grants: Grants) -> Result<VmInfo> {
        let stock = self.host().boots_stock_kernel(vm.clone())?;
        let stock = stock.then(|| self.linux_boot_files(None)).transpose()?;
        let _step = self.progress().step("booting");
        self.wire_up_again(self.host().start(vm.clone(), stock, grants)?)
    }

    pub(crate) fn linux_vm(
        &self,
        name: Name,
        image: &Image,
        shape: &Shape,
        kernel: Option<Name>,
    ) -> Result<NewVm> {
        let pages = image.disk_pages(shape.disk);
        let boot = self.linux_boot_files(kernel)?;
        let disk = self.image_disk(image, pages, &boot)?;
        Self::linux_vm_on(name, disk, image.linux(pages), shape, boot)
    }

    pub(crate) fn linux_vm_on(
        name: Name,
        disk: Name,
        linux: Linux,
        shape: &Shape,
        boot: BootFiles,
    ) -> Result<NewVm> {
        let spec =
            Spec { vcpus: shape.vcpus()?, layout: shape.layout()?, boot, linux: Some(linux) };
        Ok(NewVm { name, spec, disk: Some(disk), grants: Grants::default() })
    }

    pub(crate) fn stock(&self) -> Result<Stock> {
        stock(self.config(), self.progress())
    }

    fn linux_boot_files(&self, kernel: Option<Name>) -> Result<BootFiles> {
        let is_native = self.config().host == HostKind::Native;
        if kernel.is_none() && is_native {
            crate::local::check_linux_guests()?;
        }
        let stock = self.stock()?;
        let (path, name) = (stock.kernel(), |kind| Name::internal(kind, stock.id()));
        let open = || File::open(&path).cannot(format_args!("read {}", path.display()));
        let initramfs = || stock.initramfs().map(Cursor::new).map_err(Error::failed);
        Ok(BootFiles {
            stock: kernel.is_none(),
            kernel: kernel.map_or_else(|| self.store_as(name("kernel"), open), Ok)?,
            initrd: Some(self.store_as(name("initrd"), initramfs)?),
            cmdline: [COMMAND_LINE, if is_native { "" } else { EMULATED_COMMAND_LINE }].concat(),
        })
    }

    fn store_kernel(&self, path: &Path) -> Result<Name> {
        let elf = ramet_guest::unpack_kernel(read(path)?);
        self.store(&elf.map_err(|why| Error::invalid(format_args!("{}: {why}", path.display())))?)
    }

    fn store(&self, bytes: &[u8]) -> Result<Name> {
        self.store_as(Name::internal("file", blake3::hash(bytes)), || Ok(Cursor::new(bytes)))
    }

    fn store_as<R: Read + Seek>(
        &self,
        name: Name,
        open: impl FnOnce() -> Result<R>,
    ) -> Result<Name> {
        if !self.host().has_blob(name.clone())? {
            let (mut input, _step) = (open()?, self.progress().step("storing the kernel"));
            let size = input.seek(SeekFrom::End(0)).and_then(|size| input.rewind().map(|()| size));
            self.host().put_blob(name.clone(), size.cannot("read the kernel")?, &mut input)?;
        }
        Ok(name)
    }
}

pub fn stock(config: &Config, progress: &Progress) -> Result<Stock> {
    // Every call into the emulated host comes here, and must not end the step that it is part of.
    let step = RefCell::new(None);
    let stock = Stock::obtain(&config.cache_folder(), &|what| {
        crate::local::spawn::forbid_fork();
        step.take();
        step.replace(Some(progress.step(what)));
    });
    stock.map_err(Error::failed)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let size = File::open(path).and_then(|file| match file.metadata()?.len() {
        size if size > MAX_BOOT_FILE => Ok(size),
        _ => file.take(MAX_BOOT_FILE + 1).read_to_end(&mut bytes).map(|size| size as u64),
    });
    if size.cannot(format_args!("read {}", path.display()))? > MAX_BOOT_FILE {
        return Err(Error::invalid(format_args!("{} is past the limit of 1 GiB", path.display())));
    }
    Ok(bytes)
}
