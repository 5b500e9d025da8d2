//! The IOAPIC and COM1: their registers, and their saved state.

use std::sync::Arc;

use arbitrary::Arbitrary;
use ramet_devices::{Ioapic, Serial};
use ramet_memory::Hint;
use ramet_snapshot::Sections;

use crate::edit::{edited, sealed, unsealed};

#[derive(Arbitrary)]
enum Step<'a> {
    IoapicWrite { offset: u8, bytes: &'a [u8] },
    IoapicRead { offset: u8, width: u8 },
    Pulse { pin: u8 },
    SerialWrite { register: u8, bytes: &'a [u8] },
    SerialRead { register: u8, count: u8 },
    Type(&'a [u8]),
    Restore,
}

struct Board {
    ioapic: Arc<Ioapic>,
    serial: Serial,
}

impl Board {
    fn new() -> Self {
        let ioapic = Ioapic::new(|message| assert_eq!(message.address >> 20, 0xfee));
        Self { serial: Serial::new(ioapic.line(4), Arc::new(|| {})), ioapic }
    }

    fn save(&self) -> Sections {
        let mut saved = Sections::default();
        self.ioapic.save(&mut saved);
        self.serial.save(&mut saved);
        saved
    }

    fn load(&mut self, saved: &Sections) -> ramet_snapshot::Result<()> {
        self.ioapic.load(saved).and_then(|()| self.serial.load(saved))
    }

    fn drive(&mut self, input: &[u8]) {
        for step in crate::steps(input) {
            match step {
                Step::IoapicWrite { offset, bytes } => self.ioapic.write(offset.into(), bytes),
                Step::IoapicRead { offset, width } => {
                    self.ioapic.read(offset.into(), &mut vec![0; width.into()]);
                }
                Step::Pulse { pin } => self.ioapic.line(pin % 24).pulse(),
                Step::SerialWrite { register, bytes } => self.serial.write(register % 8, bytes),
                Step::SerialRead { register, count } => {
                    self.serial.read(register % 8, &mut vec![0; count.into()]);
                }
                Step::Type(bytes) => assert!(self.serial.send(bytes) <= bytes.len()),
                Step::Restore => self.load(&self.save()).expect("what a guest can reach restores"),
            }
        }
    }
}

pub fn ioapic(input: &[u8]) {
    Board::new().drive(input);
}

/// The first half of the input edits a state file, and the second drives what loads from it.
/// All of it also edits a hint, which is a state file too.
pub fn state(input: &[u8]) {
    _ = Sections::from_bytes(input);
    let hint = Hint::parse(&sealed(&edited(unsealed(&Hint::default().to_bytes()), input)), 1 << 24);
    assert!(
        hint.is_none_or(|hint| hint.written().take(4097).count() <= 4096),
        "a hint is unbounded"
    );
    let (mut board, (edits, steps)) = (Board::new(), input.split_at(input.len() / 2));
    let body = edited(unsealed(&board.save().to_bytes().unwrap()), edits);
    if Sections::from_bytes(&sealed(&body)).and_then(|saved| board.load(&saved)).is_ok() {
        board.drive(steps);
    }
}
