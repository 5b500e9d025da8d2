//! Lines in and out of COM1.

use core::sync::atomic::Ordering::SeqCst;

use crate::{apic, ring0};

const COM1: u16 = 0x3f8;
const PIN: u32 = 4;

pub struct Console {
    line: [u8; 128],
    length: usize,
    overflowed: bool,
    /// Whether the receiver was last seen empty, so that an interrupt will announce more.
    drained: bool,
}

impl Console {
    pub fn open() -> Self {
        apic::route(PIN, apic::SERIAL_VECTOR);
        // Interrupt on received data only.
        ring0::write_port(COM1 + 1, &[1]);
        Self { line: [0; 128], length: 0, overflowed: false, drained: false }
    }

    /// The next line, if all of it has arrived. One that is too long comes back empty.
    pub fn poll(&mut self) -> Option<&[u8]> {
        if !ring0::local(0).input.swap(false, SeqCst) && self.drained {
            return None;
        }
        loop {
            self.length += ring0::read_serial(&mut self.line[self.length..]);
            if self.line[..self.length].ends_with(b"\n") {
                let length = if self.overflowed { 0 } else { self.length };
                (self.length, self.overflowed, self.drained) = (0, false, false);
                return Some(&self.line[..length]);
            }
            if self.length < self.line.len() {
                self.drained = true;
                return None;
            }
            (self.length, self.overflowed) = (0, true);
        }
    }
}

/// Prints a line of text followed by numbers.
pub fn print(text: &str, numbers: impl IntoIterator<Item = u64>) {
    let mut line = Output { bytes: [0; 64], length: 0 };
    text.bytes().for_each(|byte| line.push(byte));
    for number in numbers {
        line.push(b' ');
        for place in (0..=number.checked_ilog10().unwrap_or(0)).rev() {
            line.push(b'0' + (number / 10_u64.pow(place) % 10) as u8);
        }
    }
    line.push(b'\n');
}

pub fn print_error(reason: &str, numbers: impl IntoIterator<Item = u64>) {
    ring0::write_port(COM1, b"err ");
    print(reason, numbers);
}

/// Gathers bytes so that a short line takes one call to ring 0.
struct Output {
    bytes: [u8; 64],
    length: usize,
}

impl Output {
    fn push(&mut self, byte: u8) {
        self.bytes[self.length] = byte;
        self.length += 1;
        if byte == b'\n' || self.length == self.bytes.len() {
            ring0::write_port(COM1, &self.bytes[..self.length]);
            self.length = 0;
        }
    }
}
