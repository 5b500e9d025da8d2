//! The I/O APIC, which turns interrupt lines into messages for local APICs.
//!
//! Every line on the board pulses, so there is no level to sample again after an end of interrupt,
//! and all messages are sent as edges.

use std::sync::{Arc, Mutex, MutexGuard};

use ramet_hypervisor::Msi;
use ramet_snapshot::{Section, Sections};
use serde::{Deserialize, Serialize};

const PINS: u8 = 24;
const SELECT: u64 = 0x00;
const WINDOW: u64 = 0x10;
const FIRST_ENTRY: u8 = 0x10;
const MASKED: u32 = 1 << 16;
const LOGICAL: u32 = 1 << 11;
/// Delivery status and remote IRR.
const READ_ONLY: u32 = 1 << 12 | 1 << 14;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct State {
    select: u8,
    id: u32,
    /// The low and high half of each pin's redirection entry.
    entries: [[u32; 2]; PINS as usize],
    /// Pins that pulsed while masked.
    waiting: u32,
}

impl Section for State {
    const KIND: &'static str = "ioapic";
    const VERSION: u32 = 1;
}

pub struct Ioapic {
    state: Mutex<State>,
    deliver: Box<dyn Fn(Msi) + Send + Sync>,
}

impl Ioapic {
    pub fn new(deliver: impl Fn(Msi) + Send + Sync + 'static) -> Arc<Self> {
        let state = State { select: 0, id: 0, entries: [[MASKED, 0]; _], waiting: 0 };
        Arc::new(Self { state: Mutex::new(state), deliver: Box::new(deliver) })
    }

    pub fn line(self: &Arc<Self>, pin: u8) -> IrqLine {
        assert!(pin < PINS);
        IrqLine { ioapic: self.clone(), pin }
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        let state = self.lock();
        let value = match (offset, state.select) {
            (SELECT, select) => select.into(),
            (WINDOW, 0 | 2) => state.id,
            (WINDOW, 1) => u32::from(PINS - 1) << 16 | 0x11,
            (WINDOW, select) => entry(select).map_or(0, |(pin, half)| state.entries[pin][half]),
            _ => 0,
        };
        crate::bus::answer_read(data, &value.to_le_bytes());
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        let mut value = [0; 4];
        crate::bus::answer_read(&mut value, data);
        let mut state = self.lock();
        match (offset, state.select, entry(state.select)) {
            (SELECT, ..) => state.select = value[0],
            (WINDOW, 0, _) => state.id = u32::from_le_bytes(value) & 0x0f00_0000,
            (WINDOW, _, Some((pin, half))) => {
                state.entries[pin][half] = u32::from_le_bytes(value) & !READ_ONLY;
                self.send_if_due(&mut state, pin);
            }
            _ => {}
        }
    }

    pub fn save(&self, to: &mut Sections) {
        to.put(&*self.lock());
    }

    pub fn load(&self, from: &Sections) -> ramet_snapshot::Result<()> {
        *self.lock() = from.get()?;
        Ok(())
    }

    fn send_if_due(&self, state: &mut State, pin: usize) {
        let [low, high] = state.entries[pin];
        if state.waiting >> pin & 1 == 1 && low & MASKED == 0 {
            state.waiting &= !(1 << pin);
            let address = 0xfee0_0000 | high >> 24 << 12 | u32::from(low & LOGICAL != 0) << 2;
            (self.deliver)(Msi { address, data: low & 0x7ff });
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

/// The pin and the half of its entry that a register number names.
fn entry(select: u8) -> Option<(usize, usize)> {
    let index = select.checked_sub(FIRST_ENTRY).filter(|index| *index < 2 * PINS)?;
    Some((usize::from(index / 2), usize::from(index % 2)))
}

#[derive(Clone)]
pub struct IrqLine {
    ioapic: Arc<Ioapic>,
    pin: u8,
}

impl IrqLine {
    pub fn pulse(&self) {
        let mut state = self.ioapic.lock();
        state.waiting |= 1 << self.pin;
        self.ioapic.send_if_due(&mut state, self.pin.into());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_pulse_on_a_masked_pin_survives_a_snapshot_and_arrives_once_unmasked() {
        let before = Ioapic::new(|_| panic!("the pin is masked"));
        before.line(4).pulse();
        let mut saved = Sections::default();
        before.save(&mut saved);

        let (sender, sent) = mpsc::channel();
        let after = Ioapic::new(move |message| sender.send(message).unwrap());
        after.load(&saved).unwrap();
        for (register, value) in [(0x19, 3u32 << 24), (0x18, 0x31), (0x18, 0x31)] {
            after.write(SELECT, &[register]);
            after.write(WINDOW, &value.to_le_bytes());
        }
        assert!(sent.try_iter().eq([Msi { address: 0xfee0_3000, data: 0x31 }]));
    }
}
