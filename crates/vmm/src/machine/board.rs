//! The devices of one machine, and the bus that leads to them.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use ramet_devices::{Ioapic, IrqLine, Notifier, Serial};
use ramet_hypervisor::{Address, Bus, Vm};
use ramet_snapshot::Sections;

use super::map;
#[cfg(target_os = "linux")]
use super::peripherals::{DeviceList, Peripherals};
use crate::stop::Stop;

const IOAPIC: std::ops::Range<u64> = map::IOAPIC as u64..map::IOAPIC as u64 + 0x1000;
const POWER_OFF: u8 = map::SLEEP_TYPE_OFF << 2 | 1 << 5;

pub struct Board {
    ioapic: Arc<Ioapic>,
    pub(super) events: IrqLine,
    serial: Mutex<Serial>,
    /// A bare machine has none.
    #[cfg(target_os = "linux")]
    pub peripherals: Option<Peripherals>,
    ending: Arc<Ending>,
}

/// Why the machine stopped, and whom to tell.
struct Ending {
    why: OnceLock<Stop>,
    notifier: Notifier,
}

impl Ending {
    fn set(&self, why: Stop) {
        if self.why.set(why).is_ok() {
            (self.notifier)();
        }
    }
}

impl Board {
    pub(super) fn new(vm: Arc<impl Vm>, notifier: Notifier) -> Self {
        let ending = Arc::new(Ending { why: OnceLock::new(), notifier: notifier.clone() });
        let ioapic = Ioapic::new({
            let ending = ending.clone();
            // A guest would wait for ever for an interrupt that was lost.
            move |message| {
                if let Err(error) = vm.interrupt(message) {
                    ending.set(Stop::Failed(error.to_string()));
                }
            }
        });
        Self {
            events: ioapic.line(map::EVENT_PIN),
            serial: Mutex::new(Serial::new(ioapic.line(map::COM1_PIN), notifier)),
            #[cfg(target_os = "linux")]
            peripherals: None,
            ioapic,
            ending,
        }
    }

    #[cfg(target_os = "linux")]
    pub(super) fn with_peripherals(
        mut self,
        list: DeviceList,
        disk: ramet_devices::Disk,
        ram: &Arc<ramet_memory::Ram>,
    ) -> Self {
        let notifier = &self.ending.notifier;
        self.peripherals = Some(Peripherals::new(list, disk, ram, &self.ioapic, notifier));
        self
    }

    pub fn serial(&self) -> MutexGuard<'_, Serial> {
        self.serial.lock().expect("no holder panics")
    }

    /// Why the machine must not go on, once it must not. The notifier is called when this is set.
    pub fn stopped(&self) -> Option<&Stop> {
        self.ending.why.get()
    }

    pub fn stop(&self, why: Stop) {
        self.ending.set(why);
    }

    pub(super) fn virtio_devices(&self) -> u8 {
        #[cfg(target_os = "linux")]
        if let Some(peripherals) = &self.peripherals {
            return peripherals.count();
        }
        0
    }

    pub(super) fn save(&self, to: &mut Sections) {
        self.ioapic.save(to);
        self.serial().save(to);
        #[cfg(target_os = "linux")]
        if let Some(peripherals) = &self.peripherals {
            peripherals.save(to);
        }
    }

    /// Comes after the vCPUs' state, which would wipe out the interrupts that this raises.
    pub(super) fn load(&self, from: &Sections) -> ramet_snapshot::Result<()> {
        self.ioapic.load(from)?;
        #[cfg(target_os = "linux")]
        if let Some(peripherals) = &self.peripherals {
            peripherals.load(from)?;
        }
        self.serial().load(from)
    }
}

fn com1_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(map::COM1)?).ok().filter(|register| *register < 8)
}

impl Bus for Board {
    fn read(&self, address: Address, data: &mut [u8]) {
        match address {
            Address::Port(port) if let Some(at) = com1_register(port) => {
                self.serial().read(at, data)
            }
            // Guests wait for these to read idle before they write.
            Address::Port(map::SLEEP_PORT | map::RESET_PORT) => data.fill(0),
            Address::Memory(at) if IOAPIC.contains(&at) => {
                self.ioapic.read(at - IOAPIC.start, data)
            }
            #[cfg(target_os = "linux")]
            Address::Memory(at)
                if let Some(peripherals) = &self.peripherals
                    && let Some((slot, offset)) = peripherals.at(at) =>
            {
                slot.read(offset, data);
            }
            _ => data.fill(0xff),
        }
    }

    fn write(&self, address: Address, data: &[u8]) {
        match address {
            Address::Port(port) if let Some(at) = com1_register(port) => {
                self.serial().write(at, data)
            }
            Address::Port(map::SLEEP_PORT) if data == [POWER_OFF] => self.stop(Stop::PowerOff),
            Address::Port(map::RESET_PORT) if data == [map::RESET_VALUE] => self.stop(Stop::Reset),
            Address::Memory(at) if IOAPIC.contains(&at) => {
                self.ioapic.write(at - IOAPIC.start, data)
            }
            #[cfg(target_os = "linux")]
            Address::Memory(at)
                if let Some(peripherals) = &self.peripherals
                    && let Some((slot, offset)) = peripherals.at(at) =>
            {
                slot.write(offset, data);
            }
            _ => {}
        }
    }
}
