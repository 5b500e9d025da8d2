//! The devices of the board.
//!
//! None has a thread. Each works only while a vCPU or the VMM's loop is inside it, so once those
//! are stopped nothing is in flight, and its state can be saved. All that a guest writes is input:
//! a guest that breaks a rule breaks its own device, and no more.

#[cfg(target_os = "linux")]
mod disk;
mod ioapic;
mod serial;
#[cfg(target_os = "linux")]
pub mod virtio;

#[cfg(target_os = "linux")]
pub use disk::Disk;
pub use ioapic::{Ioapic, IrqLine};
pub use serial::Serial;

/// Tells the VMM's loop that a device has something for it.
pub type Bell = std::sync::Arc<dyn Fn() + Send + Sync>;

/// Answers a read of any width from a little-endian value.
fn answer(data: &mut [u8], value: &[u8]) {
    let padded = value.iter().copied().chain(std::iter::repeat(0));
    data.iter_mut().zip(padded).for_each(|(to, byte)| *to = byte);
}
