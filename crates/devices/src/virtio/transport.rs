//! The registers through which a driver finds, sets up and notifies a device.

use std::sync::{Arc, Mutex, MutexGuard};

use ramet_memory::Ram;
use ramet_snapshot::{Error, Section, Sections};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_queue::QueueT;

use super::device::Device;
use super::queue::{Broken, Queue, Saved};
use crate::ioapic::IrqLine;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VENDOR: u32 = u32::from_le_bytes(*b"RAME");

/// A device as the board sees it, whatever its kind.
pub trait Slot: Send + Sync {
    fn read(&self, offset: u32, data: &mut [u8]);
    fn write(&self, offset: u32, data: &[u8]);
    fn save(&self, to: &mut Sections);
    fn load(&self, from: &Sections) -> ramet_snapshot::Result<()>;
}

/// Snapshots store this, so its fields are frozen.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    interrupts: u32,
    feature_page: u32,
    queue: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct State<D: Device> {
    registers: Registers,
    queues: Vec<Saved>,
    device: D::State,
}

impl<D: Device> Section for State<D> {
    const KIND: &'static str = D::NAME;
    const VERSION: u32 = 1;
}

/// Decodes the stored state of a device, without building one.
pub fn check_section<D: Device>(from: &Sections) -> ramet_snapshot::Result<()> {
    from.get::<State<D>>().map(drop)
}

pub struct Transport<D>(Mutex<Inner<D>>);

struct Inner<D> {
    device: D,
    registers: Registers,
    queues: Vec<Queue>,
    irq: IrqLine,
}

impl<D: Device> Transport<D> {
    pub fn new(device: D, ram: &Arc<Ram>, irq: IrqLine) -> Self {
        let queues = D::QUEUE_SIZES.iter().map(|size| Queue::new(*size, ram.clone())).collect();
        Self(Mutex::new(Inner { device, registers: Registers::default(), queues, irq }))
    }

    /// Lets `work` use the queues, if a driver has set them up, and tells the driver of the result.
    pub fn drive<T>(
        &self,
        work: impl FnOnce(&mut D, &mut [Queue]) -> Result<T, Broken>,
    ) -> Option<T> {
        self.lock().drive(work)
    }

    pub fn with_device<T>(&self, work: impl FnOnce(&mut D) -> T) -> T {
        work(&mut self.lock().device)
    }

    fn lock(&self) -> MutexGuard<'_, Inner<D>> {
        self.0.lock().expect("no holder panics")
    }
}

impl<D: Device> Inner<D> {
    fn drive<T>(
        &mut self,
        work: impl FnOnce(&mut D, &mut [Queue]) -> Result<T, Broken>,
    ) -> Option<T> {
        let health = VIRTIO_CONFIG_S_DRIVER_OK | VIRTIO_CONFIG_S_NEEDS_RESET;
        if self.registers.status & health != VIRTIO_CONFIG_S_DRIVER_OK {
            return None;
        }
        let result = work(&mut self.device, &mut self.queues);
        let mut causes = 0;
        if self.queues.iter_mut().map(Queue::take_interrupt).filter(|wanted| *wanted).count() > 0 {
            causes |= VIRTIO_MMIO_INT_VRING;
        }
        if let Err(Broken { cause }) = &result {
            tracing::warn!(
                device = D::NAME,
                cause,
                "the guest broke a device, which needs a reset"
            );
            self.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
            causes |= VIRTIO_MMIO_INT_CONFIG;
        }
        if causes != 0 {
            self.registers.interrupts |= causes;
            self.irq.pulse();
        }
        result.ok()
    }

    fn register(&self, offset: u32) -> u32 {
        let ring = self.queues.get(self.registers.queue as usize).map(|queue| &queue.ring);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => D::ID,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let features = (D::FEATURES | 1 << VIRTIO_F_VERSION_1).to_le_bytes();
                let page = features.as_chunks().0.get(self.registers.feature_page as usize);
                page.copied().map_or(0, u32::from_le_bytes)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => ring.map_or(0, |ring| ring.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => ring.is_some_and(|ring| ring.ready()).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.registers.interrupts,
            VIRTIO_MMIO_STATUS => self.registers.status,
            _ => 0,
        }
    }

    /// No device acts on which of its features the driver takes, so that choice is not kept.
    fn set_register(&mut self, offset: u32, value: u32) {
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => self.registers.feature_page = value,
            VIRTIO_MMIO_QUEUE_SEL => self.registers.queue = value,
            VIRTIO_MMIO_QUEUE_NOTIFY if (value as usize) < self.queues.len() => {
                self.drive(|device, queues| device.notify(value as usize, queues));
            }
            VIRTIO_MMIO_INTERRUPT_ACK => self.registers.interrupts &= !value,
            VIRTIO_MMIO_STATUS if value == 0 => {
                self.registers = Registers::default();
                for queue in &mut self.queues {
                    queue.ring.reset();
                }
                self.device.load(D::State::default());
            }
            VIRTIO_MMIO_STATUS => {
                self.registers.status |= value;
                // Drivers may fill queues before they say that they are ready.
                self.look_at_all_queues();
            }
            _ => self.set_queue_register(offset, value),
        }
    }

    fn set_queue_register(&mut self, offset: u32, value: u32) {
        let Some(Queue { ring, .. }) = self.queues.get_mut(self.registers.queue as usize) else {
            return;
        };
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => ring.set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_READY => ring.set_ready(value == 1),
            VIRTIO_MMIO_QUEUE_DESC_LOW => ring.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => ring.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => ring.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => ring.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => ring.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => ring.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }

    fn look_at_all_queues(&mut self) {
        self.drive(|device, queues| (0..queues.len()).try_for_each(|i| device.notify(i, queues)));
    }
}

impl<D: Device> Slot for Transport<D> {
    fn read(&self, offset: u32, data: &mut [u8]) {
        let inner = self.lock();
        match offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            Some(at) => crate::bus::answer_read(
                data,
                inner.device.config().get(at as usize..).unwrap_or(&[]),
            ),
            None => crate::bus::answer_read(data, &inner.register(offset).to_le_bytes()),
        }
    }

    fn write(&self, offset: u32, data: &[u8]) {
        if let Ok(bytes) = data.try_into() {
            self.lock().set_register(offset, u32::from_le_bytes(bytes));
        }
    }

    fn save(&self, to: &mut Sections) {
        let inner = self.lock();
        to.put(&State::<D> {
            registers: inner.registers.clone(),
            queues: inner.queues.iter().map(|queue| Saved(queue.ring.state())).collect(),
            device: inner.device.save(),
        });
    }

    /// No queue needs a kick: a notification is served before the vCPU that made it can stop, or
    /// else by the VMM's loop, which looks at its queues on every turn.
    fn load(&self, from: &Sections) -> ramet_snapshot::Result<()> {
        let State::<D> { registers, queues, device } = from.get()?;
        let damaged = || Error::Damaged(format!("the queues of {} are malformed", D::NAME));
        if !queues.iter().map(|saved| &saved.0.max_size).eq(D::QUEUE_SIZES) {
            return Err(damaged());
        }
        let mut inner = self.lock();
        for (queue, Saved(state)) in inner.queues.iter_mut().zip(queues) {
            queue.ring = state.try_into().map_err(|_| damaged())?;
        }
        inner.registers = registers;
        inner.device.load(device);
        Ok(())
    }
}
