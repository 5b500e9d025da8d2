//! The devices of the board.
//!
//! None has a thread. Each works only while a vCPU or the VMM's loop is inside it, so once those
//! are stopped nothing is in flight, and its state can be saved. All that a guest writes is input:
//! a guest that breaks a rule breaks its own device, and no more.

mod bus;
#[cfg(target_os = "linux")]
mod disk;
mod ioapic;
mod serial;
#[cfg(target_os = "linux")]
pub mod virtio;

pub use bus::Notifier;
#[cfg(target_os = "linux")]
pub use disk::{Disk, DiskError, DiskLimits, OverlayLifetime, free_bytes};
pub use ioapic::{Ioapic, IrqLine};
pub use serial::Serial;
