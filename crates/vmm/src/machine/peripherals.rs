//! The virtio devices of a Linux machine.
//!
//! A guest finds its devices once, as it boots. So a snapshot stores the list, and a restore builds
//! those devices and no others, whatever a new machine would have.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ramet_devices::virtio::{Balloon, Block, Console, Device, Net, Rng, Slot, Transport};
use ramet_devices::{Disk, Ioapic, IrqLine, Notifier};
use ramet_memory::{DeviceAccess, Ram};
use ramet_snapshot::{Error, Section, Sections};
use serde::{Deserialize, Serialize};

use super::map;

/// The names of a machine's virtio devices, in the order of their slots.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceList(Vec<String>);

impl Section for DeviceList {
    const KIND: &'static str = "devices";
    const VERSION: u32 = 1;
}

/// Every Linux machine has these, in its first slots.
const REQUIRED: [&str; 3] = [Block::NAME, Console::NAME, Net::NAME];
/// What the snapshots that store no list have after those.
const OPTIONAL_IN_VERSION_1: [&str; 2] = ["virtio-rng", "virtio-balloon"];
/// What a machine that boots has after those.
const OPTIONAL: [&str; 2] = [Rng::NAME, Balloon::NAME];

impl DeviceList {
    /// For a machine that boots.
    pub fn current() -> Self {
        Self::with_optional(&OPTIONAL)
    }

    /// The devices that the Linux guest in a snapshot knows.
    pub fn stored_in(state: &Sections) -> ramet_snapshot::Result<Self> {
        let list = state.find()?.unwrap_or_else(|| Self::with_optional(&OPTIONAL_IN_VERSION_1));
        if !list.0.iter().take(REQUIRED.len()).eq(REQUIRED) {
            return Err(Error::Damaged("its list of devices is malformed".into()));
        }
        for (position, name) in list.optional().iter().enumerate() {
            if !OPTIONAL.contains(&name.as_str()) || list.optional()[..position].contains(name) {
                let name = ramet_protocol::printable(name);
                let why = format!("it has a device {name} that this Ramet lacks; upgrade Ramet");
                return Err(Error::Damaged(why));
            }
        }
        Ok(list)
    }

    fn with_optional(optional: &[&str]) -> Self {
        Self(REQUIRED.iter().chain(optional).map(ToString::to_string).collect())
    }

    fn optional(&self) -> &[String] {
        &self.0[REQUIRED.len()..]
    }
}

pub struct Peripherals {
    pub block: Arc<Transport<Block>>,
    pub console: Arc<Transport<Console>>,
    pub net: Arc<Transport<Net>>,
    /// Set when the disk stalls. Asking the device would wait for the request that it is serving.
    disk_stalled: Arc<AtomicBool>,
    list: DeviceList,
    slots: Vec<Arc<dyn Slot>>,
}

impl Peripherals {
    /// What each device does to guest memory, which decides whether that can be mapped from a file.
    pub const ACCESS: [(&str, DeviceAccess); 5] = [
        (Block::NAME, Block::ACCESS),
        (Console::NAME, Console::ACCESS),
        (Net::NAME, Net::ACCESS),
        (Rng::NAME, Rng::ACCESS),
        (Balloon::NAME, Balloon::ACCESS),
    ];

    pub(super) fn new(
        list: DeviceList,
        disk: Disk,
        ram: &Arc<Ram>,
        ioapic: &Arc<Ioapic>,
        notifier: &Notifier,
    ) -> Self {
        let mut pins = map::FIRST_VIRTIO_PIN..;
        let mut next_line = || -> IrqLine { ioapic.line(pins.next().expect("slots are few")) };

        let disk_stalled = Arc::new(AtomicBool::new(false));
        let on_stall = {
            let disk_stalled = disk_stalled.clone();
            let notifier = notifier.clone();
            Arc::new(move || {
                disk_stalled.store(true, Ordering::Release);
                notifier();
            })
        };
        let block = Arc::new(Transport::new(Block::new(disk, on_stall), ram, next_line()));
        let console = Arc::new(Transport::new(Console::new(notifier.clone()), ram, next_line()));
        let net = Arc::new(Transport::new(Net::new(notifier.clone()), ram, next_line()));

        let mut slots: Vec<Arc<dyn Slot>> = vec![block.clone(), console.clone(), net.clone()];
        for name in list.optional() {
            slots.push(match name.as_str() {
                Rng::NAME => Arc::new(Transport::new(Rng, ram, next_line())),
                Balloon::NAME => Arc::new(Transport::new(Balloon, ram, next_line())),
                _ => unreachable!("a list holds only known devices"),
            });
        }
        Self { block, console, net, disk_stalled, list, slots }
    }

    /// Whether the disk has stalled since the last call.
    pub fn take_disk_stall(&self) -> bool {
        self.disk_stalled.swap(false, Ordering::Acquire)
    }

    pub(super) fn count(&self) -> u8 {
        self.slots.len().try_into().expect("slots are few")
    }

    pub(super) fn save(&self, to: &mut Sections) {
        to.put(&self.list);
        for slot in &self.slots {
            slot.save(to);
        }
    }

    pub(super) fn load(&self, from: &Sections) -> ramet_snapshot::Result<()> {
        self.slots.iter().try_for_each(|slot| slot.load(from))
    }

    /// The device at a guest-physical address, and the offset into its registers.
    pub(super) fn at(&self, address: u64) -> Option<(&dyn Slot, u32)> {
        let offset = u32::try_from(address).ok()?.checked_sub(map::VIRTIO)?;
        let slot = self.slots.get((offset / map::VIRTIO_STRIDE) as usize)?;
        Some((slot.as_ref(), offset % map::VIRTIO_STRIDE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(optional: &[&str]) -> ramet_snapshot::Result<DeviceList> {
        let mut state = Sections::default();
        state.put(&DeviceList::with_optional(optional));
        DeviceList::stored_in(&state)
    }

    #[test]
    fn a_snapshot_keeps_its_own_devices_and_an_unknown_one_is_named() {
        assert_eq!(stored(&[Balloon::NAME]).unwrap().optional(), [Balloon::NAME]);
        let refusal = stored(&["virtio-future"]).unwrap_err().to_string();
        assert!(refusal.contains("virtio-future") && refusal.contains("upgrade"), "{refusal}");
        assert!(stored(&[Rng::NAME; 2]).is_err());
    }
}
