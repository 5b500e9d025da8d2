//! The confined process that moves the bytes of published ports, between sockets that it is handed.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use ramet_protocol::mux::CHUNK;
use ramet_protocol::poll::{Interest, Poll, Ready};
use ramet_protocol::service::Outcome;
use ramet_protocol::wire;
use ramet_vmm::api::{Fd, link};
use ramet_vmm::process::confine_network;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use serde::{Deserialize, Serialize};

use super::helper;
use crate::process::AGENT_PATIENCE;

/// A connection to serve.
#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    pub client: Fd,
    /// A stream to the agent, which has yet to say whether it reached the port.
    pub guest: Fd,
    /// Is closed with the connection.
    pub ticket: Fd,
}

/// One of a connection's two sockets.
struct End {
    socket: OwnedFd,
    /// What was read from it, and the other end has not taken.
    read: Vec<u8>,
    /// Nothing more will be read from it.
    finished: bool,
    /// Nothing more can be written to it.
    hung_up: bool,
}

struct Connection {
    client: End,
    guest: End,
    /// Until the agent has answered, when to give up on it.
    deadline: Option<Instant>,
    _ticket: Fd,
}

/// `ramet __relay`. It ends when the process that hands it connections does.
pub fn serve_relay() -> io::Result<()> {
    helper::orders::<()>()?;
    let dialer = confine_network(helper::stdin)?;
    let mut connections: Vec<Connection> = Vec::new();
    loop {
        let mut poll = Poll::default();
        poll.watch(&dialer, Interest::IN);
        connections.iter().for_each(|connection| connection.watch(&mut poll));
        let ready = poll.wait()?;
        connections.retain_mut(|connection| connection.pump(&ready).unwrap_or(false));
        if ready.readable(&dialer) {
            let Ok(Handover { client, guest, ticket }) = link::receive(&dialer) else {
                return Ok(());
            };
            let (client, guest) = (End::new(client), End::new(guest));
            let deadline = Some(Instant::now() + AGENT_PATIENCE);
            connections.push(Connection { client, guest, deadline, _ticket: ticket });
        }
    }
}

impl Connection {
    fn watch<'a>(&'a self, poll: &mut Poll<'a>) {
        if let Some(deadline) = self.deadline {
            poll.watch(&self.guest.socket, Interest::IN);
            return poll.until(deadline);
        }
        self.client.watch(&self.guest, poll);
        self.guest.watch(&self.client, poll);
    }

    /// False once it is over. Whatever fails, the client sees its connection close.
    fn pump(&mut self, ready: &Ready) -> io::Result<bool> {
        let Self { client, guest, deadline, .. } = self;
        if let Some(at) = *deadline {
            if ready.readable(&guest.socket) {
                guest.receive()?;
            }
            match wire::decode::<Outcome>(&guest.read)? {
                None => return Ok(!guest.finished && Instant::now() < at),
                Some((Err(_), _)) => return Ok(false),
                Some((Ok(()), length)) => guest.read.drain(..length),
            };
            *deadline = None;
        }
        client.hung_up |= ready.hung_up(&client.socket);
        guest.hung_up |= ready.hung_up(&guest.socket);
        // A guest that has stopped listening may still have an answer on its way.
        match client.pour(guest, ready) {
            Err(Errno::PIPE) => (client.finished, client.read) = (true, Vec::new()),
            other => other?,
        }
        guest.pour(client, ready)?;
        // Once the guest's end is gone, a client that stays silent must not keep its place.
        let is_gone = |end: &End, other: &End| end.finished && (end.hung_up || other.finished);
        Ok(!(is_gone(guest, client) || is_gone(client, guest)))
    }
}

impl End {
    fn new(socket: Fd) -> Self {
        Self {
            socket: socket.take(),
            read: Vec::with_capacity(CHUNK),
            finished: false,
            hung_up: false,
        }
    }

    fn watch<'a>(&'a self, other: &Self, poll: &mut Poll<'a>) {
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.read.is_empty() && !self.finished);
        interest.set(Interest::OUT, !other.read.is_empty());
        // A hang-up would be reported again at every turn.
        if !(interest.is_empty() && self.hung_up) {
            poll.watch(&self.socket, interest);
        }
    }

    /// A buffer that is full reads as the end.
    fn receive(&mut self) -> Result<(), Errno> {
        match recv(&self.socket, spare_capacity(&mut self.read), RecvFlags::DONTWAIT) {
            Ok((count, _)) => self.finished = count == 0,
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn pour(&mut self, to: &Self, ready: &Ready) -> Result<(), Errno> {
        if self.read.is_empty() && !self.finished && ready.readable(&self.socket) {
            self.receive()?;
            if self.finished {
                shutdown(&to.socket, Shutdown::Write)?;
            }
        }
        if !self.read.is_empty() {
            match send(&to.socket, &self.read, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => {}
                sent => drop(self.read.drain(..sent?)),
            }
        }
        Ok(())
    }
}
