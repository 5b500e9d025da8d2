//! Whole messages on a stream that takes and gives bytes in pieces of any size.

use std::io;
use std::time::Instant;

use ramet_protocol::event_loop::WatchList;
use ramet_protocol::mux::{Mux, StreamId};
use ramet_protocol::service::Service;
use ramet_protocol::wire;

pub struct Stream {
    pub id: StreamId,
    unsent: Vec<u8>,
}

impl Stream {
    pub fn new(id: StreamId) -> Self {
        Self { id, unsent: Vec::new() }
    }

    /// Adds to `partial`, taking no byte past the request's end.
    pub fn read_request(
        &self,
        mux: &mut Mux,
        partial: &mut Vec<u8>,
    ) -> io::Result<Option<Service>> {
        while !mux.inbox(self.id).is_empty() {
            let body = partial.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix));
            let inbox = mux.inbox(self.id);
            let count = inbox.len().min(wire::PREFIX + body as usize - partial.len());
            partial.extend_from_slice(&inbox[..count]);
            mux.consume(self.id, count);
            if let Some((request, _)) = wire::decode(partial)? {
                return Ok(Some(request));
            }
        }
        Ok(None)
    }

    pub fn send<T: serde::Serialize>(&mut self, message: &T) {
        wire::encode(message, &mut self.unsent);
    }

    pub fn flush(&mut self, mux: &mut Mux) {
        while let count @ 1.. = mux.send(self.id, &self.unsent) {
            self.unsent.drain(..count);
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Whether to produce more. While this is false, writers wait on their own buffers.
    pub fn has_room(&self, mux: &Mux) -> bool {
        self.is_flushed() && mux.room(self.id) > 0
    }

    pub fn watch(&self, mux: &Mux, list: &mut WatchList) {
        if !self.is_flushed() && mux.room(self.id) > 0 {
            list.until(Instant::now());
        }
    }
}
