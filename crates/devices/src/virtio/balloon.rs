//! Free-page reporting: memory that the guest has freed goes back to the host.

use ramet_memory::DeviceAccess;

use super::device::Device;
use super::queue::{Broken, Queue};

const FEATURE_REPORTING: u64 = 1 << 5;
/// It follows the inflate and deflate queues, which are idle: the host never asks for pages.
const REPORTS: usize = 2;

pub struct Balloon;

impl Device for Balloon {
    const NAME: &'static str = "virtio-balloon";
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
    const FEATURES: u64 = FEATURE_REPORTING;
    const QUEUE_SIZES: &'static [u16] = &[8, 8, 64];
    const ACCESS: DeviceAccess = DeviceAccess::ThroughVmm;
    type State = ();

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn notify(&mut self, index: usize, queues: &mut [Queue]) -> Result<(), Broken> {
        let served = queues[index].serve_all(|request| {
            if index == REPORTS {
                for range in request.ranges() {
                    request.ram.discard(range);
                }
            }
            Ok(0)
        });
        served.map(drop)
    }

    fn save(&self) {}

    fn load(&mut self, (): ()) {}
}
