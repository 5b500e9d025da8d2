//! Gets together what a VM boots from, and hands it to the host.

use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use ramet_core::{Context, Error, Name, Result};
use ramet_guest::{GuestAssets, Release};
use ramet_node::Artifact;
use ramet_store::BootFiles;

use crate::config::HostKind;
use crate::environment::Environment;
use crate::stock_kernel::{self, guest_error};

const MAX_BOOT_FILE: u64 = 1 << 30;

/// A panic ends the VM, and so does a reboot. There is no PCI bus and no PIT. Hot-plugged memory
/// comes online by itself, and virtio needs no bounce buffers. Watchdogs take a busy host for a fault.
const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 reboot=t pci=off no_timer_check \
    memhp_default_state=online swiotlb=noforce nowatchdog tsc=nowatchdog audit=0 cryptomgr.notests";

/// QEMU 7.2 leaves garbage in the flags after `cmpxchg16b`, and a fault or an interrupt just then
/// makes it stick. The kernel's allocator can do without the instruction.
const EMULATED_COMMAND_LINE: &str = " clearcpuid=cx16";

/// A kernel of the user's own, which is stored.
pub struct OwnKernel {
    pub name: Name,
    release: Option<Release>,
}

/// What Linux boots from: Ramet's agent, and `own` or else the stock kernel.
pub fn linux_boot_files(env: &Environment, own: Option<OwnKernel>) -> Result<BootFiles> {
    let is_native = env.config.host == HostKind::Native;
    let is_stock = own.is_none();
    let (kernel, initrd) = match own {
        Some(own) => {
            (own.name.clone(), store_initramfs(env, stock_modules_for(env, &own).as_ref())?)
        }
        None => {
            if is_native {
                ramet_node::check_linux_guests()?;
            }
            let assets = env.guest_assets()?;
            (store_stock_kernel(env, &assets)?, store_initramfs(env, Some(&assets))?)
        }
    };
    let cmdline = [COMMAND_LINE, if is_native { "" } else { EMULATED_COMMAND_LINE }].concat();
    Ok(BootFiles { kernel, initrd: Some(initrd), cmdline, stock: is_stock })
}

/// The stock kernel's modules load only into a kernel of the same release.
fn stock_modules_for(env: &Environment, own: &OwnKernel) -> Option<GuestAssets> {
    let release = own.release.as_ref()?;
    let stock = stock_kernel::current(&env.config, &env.progress)?;
    stock.check().is_ok_and(|stock| stock == *release).then_some(stock)
}

fn store_stock_kernel(env: &Environment, assets: &GuestAssets) -> Result<Name> {
    store_once(env, Name::internal("kernel", assets.id()), || {
        assets.check().map_err(guest_error)?;
        let path = assets.kernel();
        File::open(&path).cannot(format_args!("read {}", path.display()))
    })
}

fn store_initramfs(env: &Environment, modules: Option<&GuestAssets>) -> Result<Name> {
    let agent_only = || Name::internal("initrd", ramet_guest::agent_digest());
    store_once(env, modules.map_or_else(agent_only, initrd_name), || {
        let initramfs =
            modules.map_or_else(ramet_guest::initramfs_without_modules, GuestAssets::initramfs);
        initramfs.map(Cursor::new).map_err(guest_error)
    })
}

/// It changes with the kernel's modules and with the agent.
pub fn initrd_name(assets: &GuestAssets) -> Name {
    Name::internal("initrd", assets.id())
}

/// Stores a user's kernel, unpacked if it is a bzImage.
pub fn store_kernel(env: &Environment, path: &Path) -> Result<OwnKernel> {
    let elf = ramet_guest::unpack_kernel(read(path)?).map_err(|why| {
        Error::invalid(format_args!("{}: {}", path.display(), ramet_core::describe(&why)))
    })?;
    Ok(OwnKernel { name: store_bytes(env, &elf)?, release: Release::of(&elf) })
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
