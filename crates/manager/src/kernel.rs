//! Gets together what a VM boots from, and hands it to the host.

use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use ramet_core::{Context, Error, ErrorKind, Name, Result};
use ramet_guest::GuestAssets;
use ramet_node::Artifact;
use ramet_store::BootFiles;

use crate::config::HostKind;
use crate::environment::Environment;

const MAX_BOOT_FILE: u64 = 1 << 30;

/// A panic ends the VM, and so does a reboot. There is no PCI bus and no PIT. Hot-plugged memory
/// comes online by itself, and virtio needs no bounce buffers. Watchdogs take a busy host for a fault.
const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 reboot=t pci=off no_timer_check \
    memhp_default_state=online swiotlb=noforce nowatchdog tsc=nowatchdog audit=0 cryptomgr.notests";

/// QEMU 7.2 leaves garbage in the flags after `cmpxchg16b`, and a fault or an interrupt just then
/// makes it stick. The kernel's allocator can do without the instruction.
const EMULATED_COMMAND_LINE: &str = " clearcpuid=cx16";

/// What Linux boots from: Ramet's agent, and `kernel` or else the stock one.
pub fn linux_boot_files(env: &Environment, kernel: Option<Name>) -> Result<BootFiles> {
    let is_native = env.config.host == HostKind::Native;
    let is_stock = kernel.is_none();
    if is_stock && is_native {
        ramet_node::check_linux_guests()?;
    }
    let assets = env.config.guest_assets(&env.progress)?;
    let kernel = match kernel {
        Some(kernel) => kernel,
        None => store_once(env, Name::internal("kernel", assets.id()), || {
            let path = assets.kernel();
            File::open(&path).cannot(format_args!("read {}", path.display()))
        })?,
    };
    let initrd = store_once(env, initrd_name(&assets), || {
        let initramfs = assets.initramfs();
        initramfs.map(Cursor::new).map_err(|error| Error::from_source(ErrorKind::Failed, error))
    })?;
    let cmdline = [COMMAND_LINE, if is_native { "" } else { EMULATED_COMMAND_LINE }].concat();
    Ok(BootFiles { kernel, initrd: Some(initrd), cmdline, stock: is_stock })
}

/// It changes with the kernel's modules and with the agent.
pub fn initrd_name(assets: &GuestAssets) -> Name {
    Name::internal("initrd", assets.id())
}

/// Stores a user's kernel, unpacked if it is a bzImage.
pub fn store_kernel(env: &Environment, path: &Path) -> Result<Name> {
    let elf = ramet_guest::unpack_kernel(read(path)?).map_err(|why| {
        Error::invalid(format_args!("{}: {}", path.display(), ramet_core::describe(&why)))
    })?;
    store_bytes(env, &elf)
}

pub fn store_initrd(env: &Environment, path: &Path) -> Result<Name> {
    store_bytes(env, &read(path)?)
}

fn store_bytes(env: &Environment, bytes: &[u8]) -> Result<Name> {
    store_once(env, Name::internal("file", bytes), || Ok(Cursor::new(bytes)))
}

fn store_once<R: Read + Seek>(
    env: &Environment,
    name: Name,
    open: impl FnOnce() -> Result<R>,
) -> Result<Name> {
    if !env.host.has(Artifact::BootFile(name.clone()))? {
        let mut input = open()?;
        let _step = env.progress.step("storing the kernel");
        let size = input.seek(SeekFrom::End(0)).cannot("read the kernel")?;
        input.rewind().cannot("read the kernel")?;
        env.host.put_boot_file(&name, size, &mut input)?;
    }
    Ok(name)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let action = || format!("read {}", path.display());
    let too_large =
        || Error::invalid(format_args!("{} is past the limit of 1 GiB", path.display()));
    let file = File::open(path).cannot(action())?;
    if file.metadata().cannot(action())?.len() > MAX_BOOT_FILE {
        return Err(too_large());
    }
    // A pipe has no length to go by.
    let mut bytes = Vec::new();
    file.take(MAX_BOOT_FILE + 1).read_to_end(&mut bytes).cannot(action())?;
    if bytes.len() as u64 > MAX_BOOT_FILE {
        return Err(too_large());
    }
    Ok(bytes)
}
