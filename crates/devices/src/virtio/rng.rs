//! The host's entropy.

use std::io::Write;

use ramet_memory::DeviceAccess;
use rustix::rand::{GetRandomFlags, getrandom};

use super::device::Device;
use super::queue::{Broken, Queue};

pub struct Rng;

impl Device for Rng {
    const NAME: &'static str = "virtio-rng";
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
    const FEATURES: u64 = 0;
    const QUEUE_SIZES: &'static [u16] = &[8];
    const ACCESS: DeviceAccess = DeviceAccess::ThroughVmm;
    type State = ();

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn notify(&mut self, _: usize, queues: &mut [Queue]) -> Result<(), Broken> {
        let served = queues[0].serve_all(|request| {
            // Up to this size, getrandom is never cut short.
            let mut random = [0; 256];
            getrandom(&mut random, GetRandomFlags::empty())?;
            Ok(request.writer()?.write(&random)?)
        });
        served.map(drop)
    }

    fn save(&self) {}

    fn load(&mut self, (): ()) {}
}
