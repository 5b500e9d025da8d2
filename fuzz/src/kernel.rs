//! The kernel loader: unpacking a bzImage, and loading an ELF file.

use std::io::Write;
use std::sync::Arc;

use ramet_hypervisor::kvm::KvmVm;
use ramet_hypervisor::{Error, Hypervisor, Platform, Result, WithVcpus};
use ramet_memory::{Layout, Ram};
use ramet_snapshot::Sections;
use ramet_vmm::machine::{Boot, Machine, Parts};

use crate::edit::edited;

/// The start of a stream in each format that kernels come in.
const FORMATS: [&[u8]; 4] = [b"\x28\xb5\x2f\xfd", b"\x1f\x8b", b"\xfd7zXZ\0", b"\x02\x21\x4c\x18"];

/// A boot loads its kernel before it asks for a VM, so this ends one just after.
struct NoHypervisor;

impl Hypervisor for NoHypervisor {
    type Vm = KvmVm;

    fn platform(&self) -> Result<Platform> {
        Err(Error::Guest("there is no hypervisor".into()))
    }

    fn create_vm(&self, _: Arc<Ram>, _: u8, _: Option<&Sections>) -> Result<WithVcpus<KvmVm>> {
        Err(self.platform().unwrap_err())
    }
}

pub fn kernel(input: &[u8]) {
    let Some((choice, input)) = input.split_first() else { return };
    let file = match FORMATS.get(usize::from(choice % 8)) {
        Some(magic) => bz_image(&[magic, input].concat()),
        None if choice % 2 == 0 => edited(bz_image(FORMATS[0]), input),
        None => edited(ramet_probe::IMAGE.into(), input),
    };
    let Ok(elf) = ramet_guest::unpack_kernel(file) else { return };
    let mut kernel = tempfile::tempfile().unwrap();
    kernel.write_all(&elf).unwrap();
    let ram = Arc::new(Ram::blank(Layout { thp: false, ..Layout::plain(64 << 20) }).unwrap());
    let parts =
        Parts { confine_vcpu: || Ok(()), ram, vcpus: 1, notifier: Arc::new(|| {}), disk: None };
    _ = Machine::boot(
        &NoHypervisor,
        parts,
        Boot { kernel: &kernel, initrd: Some(input), cmdline: "" },
    );
}

fn bz_image(payload: &[u8]) -> Vec<u8> {
    let mut image = vec![0; 1024];
    image[0x1f1] = 1;
    image[0x202..][..4].copy_from_slice(b"HdrS");
    image[0x24c..][..4].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
    [&image, payload].concat()
}
