//! What the transport needs of each kind of device.

use ramet_memory::DeviceAccess;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::queue::{Broken, Queue};

pub trait Device: Send {
    /// Also the kind of its state section.
    const NAME: &'static str;
    const ID: u32;
    const FEATURES: u64;
    const QUEUE_SIZES: &'static [u16];
    const ACCESS: DeviceAccess;
    /// What the device keeps beside its queues. It is stored, so its fields are frozen. The default
    /// value is the state after a reset.
    type State: Default + Serialize + DeserializeOwned;

    fn config(&self) -> Vec<u8>;

    /// The driver has added buffers to queue `index`. Runs on a vCPU's thread.
    fn notify(&mut self, index: usize, queues: &mut [Queue]) -> Result<(), Broken>;

    fn save(&self) -> Self::State;

    fn load(&mut self, state: Self::State);
}
