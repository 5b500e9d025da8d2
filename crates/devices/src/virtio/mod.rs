//! Virtio 1.2 devices on the MMIO transport.

mod balloon;
mod block;
mod console;
mod net;
mod queue;
mod rng;
#[cfg(test)]
mod tests;
mod transport;

pub use balloon::Balloon;
pub use block::Block;
pub use console::Console;
pub use net::Net;
pub use queue::Queue;
use ramet_memory::DeviceAccess;
pub use rng::Rng;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use transport::{Slot, Transport};

/// The driver broke a rule. The device does nothing more until it is reset.
#[derive(Debug)]
pub struct Broken;

impl<E: std::error::Error> From<E> for Broken {
    fn from(_: E) -> Self {
        Self
    }
}

pub trait Device: Send {
    /// Also the kind of its state section.
    const NAME: &'static str;
    const ID: u32;
    const FEATURES: u64;
    const QUEUE_SIZES: &'static [u16];
    const ACCESS: DeviceAccess;
    /// What the device keeps beside its queues. The default value is the state after a reset.
    type State: Default + Serialize + DeserializeOwned;

    fn config(&self) -> Vec<u8>;

    /// The driver has added buffers to queue `index`. Runs on a vCPU's thread.
    fn notify(&mut self, index: usize, queues: &mut [Queue]) -> Result<(), Broken>;

    fn save(&self) -> Self::State;

    fn load(&mut self, state: Self::State);
}
