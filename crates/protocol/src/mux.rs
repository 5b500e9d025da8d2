//! Many byte streams on one channel, as a state machine that does no I/O.
//!
//! A sender may be one window ahead of what the receiver has consumed, so a slow reader slows its
//! writer and no buffer grows. The peer is not trusted: breaking a rule is an error.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::wire::{self, invalid};

pub const MAX_STREAMS: usize = 1024;
/// The most data that one frame carries.
pub const CHUNK: usize = 64 << 10;
const WINDOW: usize = 256 << 10;
/// Streams are offered no room while this much waits for the channel.
const BUSY_BACKLOG: usize = 256 << 10;
/// Only a peer that talks and never listens gets the backlog this far.
const MAX_BACKLOG: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId(u64);

#[derive(Debug, Serialize, Deserialize)]
enum Frame<'a> {
    Control(Control),
    Open(StreamId),
    Data(StreamId, #[serde(with = "serde_bytes")] &'a [u8]),
    Credit(StreamId, usize),
    /// No more data will follow.
    Finish(StreamId),
    /// The sender has forgotten the stream.
    Close(StreamId),
}

/// Only the host opens streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

/// What arrived that is not stream data.
#[derive(Debug, PartialEq)]
pub enum Notice {
    Control(Control),
    Opened(StreamId),
}

/// What the peer has done with its end of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Open,
    Finished,
    Closed,
}

#[derive(Debug)]
struct Stream {
    inbox: VecDeque<u8>,
    /// Bytes consumed that the peer has not been credited for.
    owed: usize,
    credit: usize,
    /// The peer has said that no more data will follow.
    peer_finished: bool,
    peer_closed: bool,
}

impl Stream {
    fn new() -> Self {
        Self {
            inbox: VecDeque::new(),
            owed: 0,
            credit: WINDOW,
            peer_finished: false,
            peer_closed: false,
        }
    }
}

#[derive(Debug)]
pub struct Mux {
    side: Side,
    streams: BTreeMap<StreamId, Stream>,
    next_id: u64,
    input: Vec<u8>,
    parsed: usize,
    output: Vec<u8>,
    /// Frames kept back while the channel must stay silent.
    held: Option<Vec<u8>>,
}

impl Mux {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            streams: BTreeMap::new(),
            next_id: 0,
            input: Vec::new(),
            parsed: 0,
            output: Vec::new(),
            held: None,
        }
    }

    /// Takes bytes from the channel. Drain [`Self::next_notice`] afterwards.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.input.drain(..std::mem::take(&mut self.parsed));
        self.input.extend_from_slice(bytes);
    }

    /// Applies the frames that have arrived, up to the first that the caller must act on.
    pub fn next_notice(&mut self) -> io::Result<Option<Notice>> {
        if self.backlog() > MAX_BACKLOG {
            return Err(invalid("the peer has stopped reading the channel"));
        }
        while let Some((frame, size)) = wire::decode(&self.input[self.parsed..])? {
            self.parsed += size;
            if let Some(notice) = apply(frame, &mut self.streams, self.side)? {
                return Ok(Some(notice));
            }
        }
        Ok(None)
    }

    /// The bytes that wait for the channel.
    pub fn output(&self) -> &[u8] {
        &self.output
    }

    /// Records that the channel took `count` bytes of [`Self::output`].
    pub fn sent(&mut self, count: usize) {
        self.output.drain(..count);
    }

    /// Sends a control message, even while streams are held.
    pub fn control(&mut self, message: Control) {
        wire::encode(&Frame::Control(message), &mut self.output);
    }

    /// Keeps back all that streams send from now on.
    pub fn hold(&mut self) {
        self.held.get_or_insert_default();
    }

    pub fn release(&mut self) {
        self.output.extend(self.held.take().unwrap_or_default());
    }

    /// Forgets every stream without a word to the peer, which is starting afresh.
    pub fn new_epoch(&mut self) {
        self.streams.clear();
        self.held = None;
    }

    /// A new stream, unless there are too many.
    pub fn open(&mut self) -> Option<StreamId> {
        if self.streams.len() >= MAX_STREAMS || self.backlog() > MAX_BACKLOG {
            return None;
        }
        let id = StreamId(self.next_id);
        self.next_id += 1;
        self.streams.insert(id, Stream::new());
        self.queue(&Frame::Open(id));
        Some(id)
    }

    /// How many bytes [`Self::send`] takes now.
    pub fn room(&self, id: StreamId) -> usize {
        match self.streams.get(&id) {
            Some(stream) if self.backlog() < BUSY_BACKLOG => stream.credit.min(CHUNK),
            _ => 0,
        }
    }

    /// Sends as much of `bytes` as there is room for, and returns how much that was.
    pub fn send(&mut self, id: StreamId, bytes: &[u8]) -> usize {
        let count = bytes.len().min(self.room(id));
        if count > 0
            && let Some(stream) = self.streams.get_mut(&id)
        {
            stream.credit -= count;
            self.queue(&Frame::Data(id, &bytes[..count]));
        }
        count
    }

    /// The oldest bytes that have arrived and are not consumed. Empty only if there are none.
    pub fn inbox(&self, id: StreamId) -> &[u8] {
        self.streams.get(&id).map_or(&[], |stream| stream.inbox.as_slices().0)
    }

    pub fn consume(&mut self, id: StreamId, count: usize) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.inbox.drain(..count);
        stream.owed += count;
        if stream.owed >= WINDOW / 4 {
            let credit = Frame::Credit(id, std::mem::take(&mut stream.owed));
            self.queue(&credit);
        }
    }

    pub fn peer(&self, id: StreamId) -> Peer {
        match self.streams.get(&id) {
            None | Some(Stream { peer_closed: true, .. }) => Peer::Closed,
            Some(Stream { peer_finished: true, .. }) => Peer::Finished,
            Some(_) => Peer::Open,
        }
    }

    /// Whether the peer ended its data in order, even if it has closed the stream since.
    pub fn has_finished(&self, id: StreamId) -> bool {
        self.streams.get(&id).is_some_and(|stream| stream.peer_finished)
    }

    /// Whether all that the peer will ever send has been consumed.
    pub fn at_end(&self, id: StreamId) -> bool {
        self.peer(id) != Peer::Open && self.inbox(id).is_empty()
    }

    pub fn finish(&mut self, id: StreamId) {
        self.queue(&Frame::Finish(id));
    }

    pub fn close(&mut self, id: StreamId) {
        if self.streams.remove(&id).is_some_and(|stream| !stream.peer_closed) {
            self.queue(&Frame::Close(id));
        }
    }

    fn queue(&mut self, frame: &Frame) {
        wire::encode(frame, self.held.as_mut().unwrap_or(&mut self.output));
    }

    fn backlog(&self) -> usize {
        self.output.len() + self.held.as_ref().map_or(0, Vec::len)
    }
}

/// Frames for unknown streams are dropped: they crossed our `Close` on the way.
fn apply(
    frame: Frame,
    streams: &mut BTreeMap<StreamId, Stream>,
    side: Side,
) -> io::Result<Option<Notice>> {
    match frame {
        Frame::Control(message) => return Ok(Some(Notice::Control(message))),
        Frame::Open(_) if side == Side::Host => return Err(invalid("the guest opened a stream")),
        Frame::Open(id) => {
            streams.insert(id, Stream::new());
            return Ok(Some(Notice::Opened(id)));
        }
        Frame::Data(id, bytes) => {
            if let Some(stream) = streams.get_mut(&id) {
                if stream.inbox.len() + stream.owed + bytes.len() > WINDOW {
                    return Err(invalid("the peer sent past its window"));
                }
                stream.inbox.extend(bytes);
            }
        }
        Frame::Credit(id, bytes) => {
            if let Some(stream) = streams.get_mut(&id) {
                let credit = stream.credit.checked_add(bytes).filter(|sum| *sum <= WINDOW);
                stream.credit = credit.ok_or_else(|| invalid("the peer gave too much credit"))?;
            }
        }
        Frame::Finish(id) => {
            if let Some(stream) = streams.get_mut(&id) {
                stream.peer_finished = true;
            }
        }
        Frame::Close(id) => {
            if let Some(stream) = streams.get_mut(&id) {
                stream.peer_closed = true;
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carry(from: &mut Mux, to: &mut Mux, most: usize) -> Vec<Notice> {
        let count = from.output().len().min(most);
        to.feed(&from.output()[..count]);
        from.sent(count);
        std::iter::from_fn(|| to.next_notice().unwrap()).collect()
    }

    fn pair() -> (Mux, Mux, StreamId) {
        let mut host = Mux::new(Side::Host);
        let mut guest = Mux::new(Side::Guest);
        let id = host.open().unwrap();
        assert_eq!(carry(&mut host, &mut guest, usize::MAX), [Notice::Opened(id)]);
        (host, guest, id)
    }

    #[test]
    fn bytes_arrive_in_order_however_the_channel_cuts_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let message: Vec<u8> = (0..3 * WINDOW).map(|_| random.u8(..)).collect();
        let (mut host, mut guest, id) = pair();
        let mut sent = 0;
        let mut received = Vec::new();
        while received.len() < message.len() {
            sent += host.send(id, &message[sent..message.len().min(sent + random.usize(..9000))]);
            carry(&mut host, &mut guest, random.usize(..9000));
            let count = guest.inbox(id).len().min(random.usize(..7000));
            received.extend_from_slice(&guest.inbox(id)[..count]);
            guest.consume(id, count);
            carry(&mut guest, &mut host, random.usize(..5));
        }
        assert!(received == message);
    }

    #[test]
    fn a_stalled_reader_stops_its_own_stream_only() {
        let (mut host, mut guest, stalled) = pair();
        while host.send(stalled, &[7; CHUNK]) > 0 {
            carry(&mut host, &mut guest, usize::MAX);
        }
        assert_eq!(guest.inbox(stalled).len(), WINDOW);
        let other = host.open().unwrap();
        host.send(other, b"hello");
        carry(&mut host, &mut guest, usize::MAX);
        assert_eq!(guest.inbox(other), b"hello");
    }

    #[test]
    fn held_streams_are_silent_until_released() {
        let (mut host, mut guest, id) = pair();
        host.hold();
        host.send(id, b"later");
        host.control(Control::Thaw);
        assert_eq!(carry(&mut host, &mut guest, usize::MAX), [Notice::Control(Control::Thaw)]);
        assert_eq!(guest.inbox(id), b"");
        host.release();
        carry(&mut host, &mut guest, usize::MAX);
        assert_eq!(guest.inbox(id), b"later");
    }

    #[test]
    fn a_guest_that_breaks_a_rule_is_refused() {
        let id = StreamId(0);
        let flood = vec![0; WINDOW + 1];
        for frame in [Frame::Open(id), Frame::Data(id, &flood), Frame::Credit(id, usize::MAX)] {
            let (mut host, ..) = pair();
            let mut bytes = Vec::new();
            wire::encode(&frame, &mut bytes);
            host.feed(&bytes);
            assert!(host.next_notice().is_err());
        }
    }
}
