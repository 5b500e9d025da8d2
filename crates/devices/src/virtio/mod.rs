//! Virtio 1.2 devices on the MMIO transport.

mod balloon;
mod block;
mod console;
mod device;
mod net;
mod queue;
mod rng;
#[cfg(test)]
mod tests;
mod transport;

pub use balloon::Balloon;
pub use block::Block;
pub use console::Console;
pub use device::Device;
pub use net::Net;
pub use queue::{Broken, Queue};
pub use rng::Rng;
pub use transport::{Slot, Transport, check_section};
