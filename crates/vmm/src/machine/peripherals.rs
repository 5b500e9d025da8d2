//! The virtio devices of a Linux machine. A snapshot freezes its devices, so each has them all.

use std::sync::Arc;

use ramet_devices::Disk;
use ramet_devices::virtio::{Balloon, Block, Console, Device, Net, Rng, Slot, Transport};
use ramet_memory::{DeviceAccess, Ram};

use super::{Board, map};

pub struct Peripherals {
    pub block: Transport<Block>,
    pub console: Transport<Console>,
    pub net: Transport<Net>,
    rng: Transport<Rng>,
    balloon: Transport<Balloon>,
}

impl Peripherals {
    pub(super) const COUNT: u8 = 5;

    /// What each does to guest memory, for [`ramet_memory::gate`].
    pub const ACCESS: [(&str, DeviceAccess); Self::COUNT as usize] = [
        (Block::NAME, Block::ACCESS),
        (Console::NAME, Console::ACCESS),
        (Net::NAME, Net::ACCESS),
        (Rng::NAME, Rng::ACCESS),
        (Balloon::NAME, Balloon::ACCESS),
    ];

    pub(super) fn new(disk: Disk, ram: &Arc<Ram>, board: &Board) -> Self {
        let line = |slot: u8| board.ioapic.line(map::FIRST_VIRTIO_PIN + slot);
        Self {
            block: Transport::new(Block { disk }, ram, line(0)),
            console: Transport::new(Console::new(board.bell.clone()), ram, line(1)),
            net: Transport::new(Net::new(board.bell.clone()), ram, line(2)),
            rng: Transport::new(Rng, ram, line(3)),
            balloon: Transport::new(Balloon, ram, line(4)),
        }
    }

    pub(super) fn slots(&self) -> [&dyn Slot; Self::COUNT as usize] {
        [&self.block, &self.console, &self.net, &self.rng, &self.balloon]
    }

    /// The device at a guest-physical address, and the offset into its registers.
    pub(super) fn at(all: &Option<Self>, address: u64) -> Option<(&dyn Slot, u32)> {
        let offset = u32::try_from(address).ok()?.checked_sub(map::VIRTIO)?;
        let slot = *all.as_ref()?.slots().get((offset / map::VIRTIO_STRIDE) as usize)?;
        Some((slot, offset % map::VIRTIO_STRIDE))
    }
}
