//! What all devices share in how they meet the guest and the VMM.

/// Wakes the VMM's event loop, because a device has work for it.
pub type Notifier = std::sync::Arc<dyn Fn() + Send + Sync>;

/// Answers a read of any width from a little-endian value.
pub fn answer_read(data: &mut [u8], value: &[u8]) {
    let padded = value.iter().copied().chain(std::iter::repeat(0));
    for (to, byte) in data.iter_mut().zip(padded) {
        *to = byte;
    }
}
