//! DNS over TCP, where each message follows its length. The guest's queries are taken one at a time.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};

/// More than a query with the longest name and any options needs.
const MAX_RECEIVED: usize = 2048;
const PREFIX: usize = size_of::<u16>();

/// What the guest's connection to its name server leads to, in place of a socket.
#[derive(Default)]
pub(crate) struct DnsStream {
    received: Vec<u8>,
    reply: VecDeque<u8>,
    awaiting_reply: bool,
    guest_finished: bool,
}

/// `message` is shorter than 64 KiB.
pub(super) fn framed(message: &[u8]) -> Vec<u8> {
    let length = u16::try_from(message.len()).unwrap_or(u16::MAX);
    [&length.to_be_bytes(), message].concat()
}

/// The message at the front of `bytes`, once all of it is there.
pub(super) fn unframed(bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk::<PREFIX>()?;
    rest.get(..u16::from_be_bytes(*length).into())
}

impl DnsStream {
    /// The next query, once the reply to the last one has been read.
    pub fn next_query(&mut self) -> Option<Vec<u8>> {
        if self.awaiting_reply || !self.reply.is_empty() {
            return None;
        }
        let query = unframed(&self.received)?.to_vec();
        self.received.drain(..PREFIX + query.len());
        self.awaiting_reply = true;
        Some(query)
    }

    pub fn set_reply(&mut self, reply: &[u8]) {
        self.reply = framed(reply).into();
        self.awaiting_reply = false;
    }

    /// The guest will ask nothing more.
    pub fn finish(&mut self) {
        self.guest_finished = true;
    }
}

impl Write for DnsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(MAX_RECEIVED - self.received.len());
        self.received.extend_from_slice(&bytes[..count]);
        match count {
            0 if unframed(&self.received).is_none() => Err(ErrorKind::InvalidData.into()),
            0 => Err(ErrorKind::WouldBlock.into()),
            _ => Ok(count),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for DnsStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let has_query = self.awaiting_reply || unframed(&self.received).is_some();
        if self.reply.is_empty() && (has_query || !self.guest_finished) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.reply.read(buffer)
    }
}
