//! Conversions that every call to WHP needs.

use windows_sys::core::HRESULT;

use crate::{Error, Result};

/// Turns a call's result into one that says what WHP refused.
pub fn check(action: &'static str, result: HRESULT) -> Result<()> {
    if result >= 0 {
        return Ok(());
    }
    Err(Error::Call { action, error: std::io::Error::other(format!("HRESULT {result:#010x}")) })
}

/// A buffer's size or an array's length, as the API takes it.
pub fn narrow(size: usize) -> u32 {
    size.try_into().expect("buffers are bounded by the size of a state file")
}
