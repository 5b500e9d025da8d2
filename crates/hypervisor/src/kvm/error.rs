//! Turns KVM's error numbers into errors that say what was asked of it.

use crate::Error;

/// For `map_err`.
pub fn refused(action: &'static str) -> impl FnOnce(kvm_ioctls::Error) -> Error {
    move |error| Error::Call { action, error: error.into() }
}
