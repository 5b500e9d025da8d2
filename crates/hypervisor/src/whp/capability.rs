//! Asks WHP what this host offers.
#![expect(unsafe_code, reason = "calls WHP with a buffer")]

use windows_sys::Win32::Foundation::WHV_E_UNKNOWN_CAPABILITY;
use windows_sys::Win32::System::Hypervisor::*;
use zerocopy::{FromBytes, IntoBytes};

use super::api::Api;
use super::call::{check, narrow};
use crate::Result;

/// `BanksCount`, with the reserved word after it.
pub const TWO_BANKS: u64 = 2;

/// `None` if this version of Windows has not heard of it.
pub fn capability<T: FromBytes + IntoBytes>(api: &dyn Api, code: i32) -> Result<Option<T>> {
    // Even a 32-bit capability wants a buffer of 64 bits, and the banks want their count set.
    let count = if code == WHvCapabilityCodeProcessorFeaturesBanks { TWO_BANKS } else { 0 };
    let mut buffer = [count, 0, 0];
    let mut written = 0;
    let size = narrow(size_of::<T>().clamp(8, size_of_val(&buffer)));
    // SAFETY: the buffer has at least `size` bytes.
    match unsafe { api.WHvGetCapability(code, buffer.as_mut_ptr().cast(), size, &mut written) } {
        WHV_E_UNKNOWN_CAPABILITY => Ok(None),
        result => {
            check("report its capabilities", result)?;
            Ok(T::read_from_prefix(buffer.as_bytes()).ok().map(|(value, _)| value))
        }
    }
}
