//! COM1: a 16550 whose far end is the VMM's loop.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, Write};

use ramet_snapshot::{Section, Sections};
use serde::{Deserialize, Serialize};
use vm_superio::serial::SerialEvents;
use vm_superio::{SerialState, Trigger};

use crate::bus::Notifier;
use crate::ioapic::IrqLine;

/// The loop takes output long before there is this much, unless it is stuck.
const MAX_OUTPUT: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct State(#[serde(with = "Registers")] SerialState);

impl Section for State {
    const KIND: &'static str = "serial";
    const VERSION: u32 = 1;
}

pub struct Serial {
    uart: vm_superio::Serial<IrqLine, Wakeup, Output>,
}

impl Serial {
    pub fn new(irq: IrqLine, notifier: Notifier) -> Self {
        let output = Output { bytes: Vec::new(), notifier: notifier.clone() };
        Self {
            uart: vm_superio::Serial::with_events(
                irq,
                Wakeup { notifier, wanted: false.into() },
                output,
            ),
        }
    }

    /// More than one byte is a string instruction, which repeats the access.
    pub fn read(&mut self, register: u8, data: &mut [u8]) {
        data.fill_with(|| self.uart.read(register));
    }

    pub fn write(&mut self, register: u8, data: &[u8]) {
        // Neither the line nor the output can fail.
        for byte in data {
            _ = self.uart.write(register, *byte);
        }
    }

    /// Offers input, and returns how much the FIFO took. If that was not all, the notifier is called when
    /// the FIFO has run empty.
    pub fn send(&mut self, input: &[u8]) -> usize {
        let taken = self.uart.enqueue_raw_bytes(input).unwrap_or(0);
        self.uart.events().wanted.set(taken < input.len());
        taken
    }

    /// What the guest has written. The notifier is called for the first byte after each call.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.uart.writer_mut().bytes)
    }

    pub fn save(&self, to: &mut Sections) {
        to.put(&State(self.uart.state()));
    }

    /// Raises the interrupt again if one was pending, so that output goes on.
    pub fn load(&mut self, from: &Sections) -> ramet_snapshot::Result<()> {
        let irq = self.uart.interrupt_evt().clone();
        let notifier = self.uart.events().notifier.clone();
        let output = Output { bytes: self.take_output(), notifier: notifier.clone() };
        self.uart = vm_superio::Serial::from_state(
            &from.get::<State>()?.0,
            irq,
            Wakeup { notifier, wanted: true.into() },
            output,
        )
        .map_err(|error| ramet_snapshot::Error::Damaged(format!("COM1: {error}")))?;
        Ok(())
    }
}

impl Trigger for IrqLine {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.pulse();
        Ok(())
    }
}

struct Wakeup {
    notifier: Notifier,
    wanted: Cell<bool>,
}

impl SerialEvents for Wakeup {
    fn buffer_read(&self) {}
    fn out_byte(&self) {}
    fn tx_lost_byte(&self) {}
    fn in_buffer_empty(&self) {
        if self.wanted.take() {
            (self.notifier)();
        }
    }
}

struct Output {
    bytes: Vec<u8>,
    notifier: Notifier,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.is_empty() {
            (self.notifier)();
        }
        if self.bytes.len() < MAX_OUTPUT {
            self.bytes.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
