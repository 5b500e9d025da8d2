//! DNS over TCP, where each message follows its length. The guest's questions are taken one at a time.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};

/// More than a question with the longest name and any options needs.
const MAX_HEARD: usize = 2048;
const PREFIX: usize = size_of::<u16>();

/// What the guest's connection to its name server leads to, in place of a socket.
#[derive(Default)]
pub(crate) struct Dialogue {
    heard: Vec<u8>,
    answer: VecDeque<u8>,
    waiting: bool,
    finished: bool,
}

/// `message` is shorter than 64 KiB.
pub(crate) fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap_or(u16::MAX).to_be_bytes(), message].concat()
}

/// The message at the front of `bytes`, once all of it is there.
pub(crate) fn unframed(bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk::<PREFIX>()?;
    rest.get(..u16::from_be_bytes(*length).into())
}

impl Dialogue {
    /// The next question, once the last one's answer has been read.
    pub fn question(&mut self) -> Option<Vec<u8>> {
        let idle = !self.waiting && self.answer.is_empty();
        let question = unframed(&self.heard).filter(|_| idle)?.to_vec();
        self.heard.drain(..PREFIX + question.len());
        self.waiting = true;
        Some(question)
    }

    pub fn answer(&mut self, reply: &[u8]) {
        (self.answer, self.waiting) = (framed(reply).into(), false);
    }

    /// The guest will ask nothing more.
    pub fn finish(&mut self) {
        self.finished = true;
    }
}

impl Write for Dialogue {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(MAX_HEARD - self.heard.len());
        self.heard.extend_from_slice(&bytes[..count]);
        match count {
            0 if unframed(&self.heard).is_none() => Err(ErrorKind::InvalidData.into()),
            0 => Err(ErrorKind::WouldBlock.into()),
            _ => Ok(count),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Dialogue {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let more = !self.finished || self.waiting || unframed(&self.heard).is_some();
        if self.answer.is_empty() && more {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.answer.read(buffer)
    }
}
