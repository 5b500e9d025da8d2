//! A vCPU's floating-point and vector registers, as the bytes of an XSAVE area.
#![expect(unsafe_code, reason = "the XSAVE area has a variable size")]

use kvm_bindings::{Xsave, kvm_xsave};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use zerocopy::IntoBytes;

use super::error::refused;
use crate::{Error, Result};

/// Every area is at least this long.
pub const MIN_BYTES: usize = size_of::<kvm_xsave>();

/// The size of the area that this host's KVM reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct XsaveSize {
    /// 32-bit words past [`MIN_BYTES`].
    extra_words: usize,
}

impl XsaveSize {
    /// Before Linux 5.17 there is no such capability, and no area is larger than the least.
    pub fn of(vm: &VmFd) -> Self {
        let bytes = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        Self { extra_words: bytes.saturating_sub(MIN_BYTES).div_ceil(size_of::<u32>()) }
    }

    fn empty_area(self) -> Xsave {
        Xsave::new(self.extra_words).expect("KVM's size is within its own limit")
    }
}

pub fn get(vcpu: &VcpuFd, size: XsaveSize) -> Result<Vec<u8>> {
    let failed = refused("read the FPU's state");
    if size.extra_words == 0 {
        return Ok(vcpu.get_xsave().map_err(failed)?.region.as_bytes().to_vec());
    }
    let mut area = size.empty_area();
    // SAFETY: `area` is as large as KVM said that it must be.
    unsafe { vcpu.get_xsave2(&mut area) }.map_err(failed)?;
    Ok([area.as_fam_struct_ref().xsave.region.as_bytes(), area.as_slice().as_bytes()].concat())
}

pub fn set(vcpu: &VcpuFd, size: XsaveSize, saved: &[u8]) -> Result<()> {
    let (fixed, extra) = saved.split_at_checked(MIN_BYTES).ok_or_else(wrong_size)?;
    let mut area = size.empty_area();
    let room = area.as_mut_slice().as_mut_bytes().get_mut(..extra.len());
    room.ok_or_else(wrong_size)?.copy_from_slice(extra);
    // SAFETY: the area's length is left as it is.
    let header = unsafe { area.as_mut_fam_struct() };
    header.xsave.region.as_mut_bytes().copy_from_slice(fixed);
    // SAFETY: `area` is as large as KVM said that it must be.
    unsafe { vcpu.set_xsave2(&area) }.map_err(refused("set the FPU's state"))
}

pub fn wrong_size() -> Error {
    Error::State("its XSAVE area has the wrong size".into())
}
