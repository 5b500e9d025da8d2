//! One connection: moves bytes between the guest and its peer.
//!
//! In each direction, the end of the stream is passed on only after its last byte. Whatever stops a
//! stream short of that resets the connection, so that no reader takes a part for the whole.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;

use smoltcp::socket::tcp::{Socket, State};
use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;

use super::guest_end::GuestEnd;
use super::interface::Interface;
use super::peer::Peer;
use crate::link::Link;

/// How the guest's packets name a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Endpoints {
    pub guest_port: u16,
    /// The address that the guest asked for.
    pub remote: SocketAddrV4,
}

pub struct Connection {
    pub endpoints: Endpoints,
    /// Tells a repeat of this connection's SYN from that of a new one between the same endpoints.
    pub first_sequence_number: TcpSeqNumber,
    pub peer: Peer,
    guest: Guest,
    upload: Upload,
    /// The peer has sent its last byte.
    peer_finished: bool,
    /// Readiness is edge-triggered, so it is remembered until a read would block.
    pub peer_readable: bool,
    /// Whether something has happened since it was last advanced.
    pub has_events: bool,
    /// When it was last advanced for an event. The timers of a silent connection do not count.
    pub last_active: Instant,
}

enum Guest {
    /// Its SYN is held until the peer accepts, so that a refusal reaches it as one.
    Waiting {
        syn: Vec<u8>,
    },
    Connected(GuestEnd),
    /// It has closed or reset its end. The rest of a complete upload may still be due to the peer.
    Gone,
}

/// The stream from the guest to the peer.
enum Upload {
    Open,
    /// The guest has finished, and these are the bytes that the peer has not taken. They are kept
    /// here because smoltcp discards its buffer when the guest's end closes.
    Draining(VecDeque<u8>),
    /// The peer's socket has every byte, and the end.
    Complete,
    Failed,
}

#[derive(PartialEq)]
pub enum Status {
    Open,
    Over,
}

impl Connection {
    pub fn new(
        endpoints: Endpoints,
        first_sequence_number: TcpSeqNumber,
        syn: &[u8],
        peer: Peer,
    ) -> Self {
        Self {
            endpoints,
            first_sequence_number,
            peer,
            guest: Guest::Waiting { syn: syn.into() },
            upload: Upload::Open,
            peer_finished: false,
            peer_readable: false,
            has_events: true,
            last_active: Instant::ZERO,
        }
    }

    pub fn on_packet(&mut self, packet: &[u8], interface: &mut Interface, link: &mut Link) {
        self.has_events = true;
        match &mut self.guest {
            Guest::Waiting { .. } => {}
            Guest::Connected(end) => {
                end.deliver(packet, interface, link);
                if matches!(self.upload, Upload::Open) && end.has_received_fin() {
                    self.upload = Upload::Draining(take_received(end.socket()));
                }
            }
            Guest::Gone => interface.refuse(packet, link),
        }
    }

    /// For a guest that has shown that it no longer knows this connection.
    pub fn detach_guest(&mut self) {
        self.guest = Guest::Gone;
        self.has_events = true;
    }

    /// Whether the guest has closed its side, and would lose none of its bytes if this were dropped.
    pub fn upload_is_complete(&self) -> bool {
        matches!(self.upload, Upload::Complete)
    }

    /// Ends the connection, and tells a guest that still reads that the peer's stream was cut.
    pub fn abort(self, interface: &mut Interface, link: &mut Link) {
        if let Guest::Connected(mut end) = self.guest {
            end.socket().abort();
            end.transmit(interface, link);
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        match &self.guest {
            Guest::Connected(end) => end.next_timer,
            Guest::Waiting { .. } | Guest::Gone => None,
        }
    }

    pub fn advance(&mut self, interface: &mut Interface, link: &mut Link) -> Status {
        if let Guest::Waiting { syn } = &self.guest {
            let end = match self.peer.is_connected() {
                Ok(false) => return Status::Open,
                Ok(true) => GuestEnd::listen(self.endpoints.remote),
                Err(_) => None,
            };
            let Some(mut end) = end else {
                interface.refuse(syn, link);
                return Status::Over;
            };
            end.deliver(syn, interface, link);
            self.guest = Guest::Connected(end);
        }

        // The name server has no events of its own.
        self.peer_readable |= matches!(self.peer, Peer::NameServer(_));
        if self.pump_upload().and_then(|()| self.pump_download()).is_err() {
            self.upload = Upload::Failed;
        }
        if let Guest::Connected(end) = &mut self.guest {
            if matches!(self.upload, Upload::Failed) {
                end.socket().abort();
            }
            end.transmit(interface, link);
            if !end.is_over(interface.now()) {
                return Status::Open;
            }
            self.guest = Guest::Gone;
        }
        if matches!(self.upload, Upload::Draining(_)) && self.check_peer_is_silent().is_ok() {
            return Status::Open;
        }
        Status::Over
    }

    fn pump_upload(&mut self) -> io::Result<()> {
        match (&mut self.upload, &mut self.guest) {
            (Upload::Open, Guest::Connected(end)) => {
                let socket = end.socket();
                while socket.can_recv() {
                    let written = socket.recv(|bytes| progress(self.peer.write(bytes)));
                    if written.map_err(io::Error::other)??.is_none() {
                        break;
                    }
                }
            }
            (Upload::Draining(rest), _) => {
                while !rest.is_empty() {
                    let (count, written) = progress(self.peer.write(rest.as_slices().0));
                    if written?.is_none() {
                        return Ok(());
                    }
                    rest.drain(..count);
                }
                self.peer.finish()?;
                self.upload = Upload::Complete;
            }
            _ => {}
        }
        Ok(())
    }

    fn pump_download(&mut self) -> io::Result<()> {
        let Guest::Connected(end) = &mut self.guest else { return Ok(()) };
        let socket = end.socket();
        while self.peer_readable && !self.peer_finished && socket.can_send() {
            let read = socket.send(|room| progress(self.peer.read(room)));
            match read.map_err(io::Error::other)?? {
                None => self.peer_readable = false,
                Some(0) => self.peer_finished = true,
                Some(_) => {}
            }
        }
        // Once it has answered the guest's FIN with its own, smoltcp does not see the guest reopen
        // its window. So in that order of closing, the FIN waits until all else is acknowledged.
        let must_wait = socket.state() == State::CloseWait && socket.send_queue() > 0;
        if self.peer_finished && !must_wait {
            socket.close();
        }
        Ok(())
    }

    /// Bytes for a guest that is gone call for a reset, as on any host. A peer that writes before
    /// it reads would otherwise wait for good.
    fn check_peer_is_silent(&mut self) -> io::Result<()> {
        match progress(self.peer.read(&mut [0])).1? {
            None | Some(0) => Ok(()),
            Some(_) => Err(ErrorKind::BrokenPipe.into()),
        }
    }
}

fn take_received(socket: &mut Socket) -> VecDeque<u8> {
    let mut bytes = vec![0; socket.recv_queue()];
    // It fails only if there are no bytes.
    _ = socket.recv_slice(&mut bytes);
    bytes.into()
}

/// A read's or a write's result as smoltcp's buffers take it: how many bytes moved, and then that
/// number again for the caller, or none if the call would block.
fn progress(result: io::Result<usize>) -> (usize, io::Result<Option<usize>>) {
    match result {
        Ok(count) => (count, Ok(Some(count))),
        Err(error) if error.kind() == ErrorKind::WouldBlock => (0, Ok(None)),
        Err(error) => (0, Err(error)),
    }
}
