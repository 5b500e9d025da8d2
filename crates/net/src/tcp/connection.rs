//! One connection: moves bytes between the guest's smoltcp socket and its far end.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddrV4};
use std::time::Duration;

use mio::Token;
use mio::net::TcpStream;
use rustix::net::sockopt;
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;

use super::Engine;
use crate::dialogue::Dialogue;
use crate::dns::Query;
use crate::link::{Link, Port};
use crate::names::{Asker, Names};
use crate::stack::Context;

/// Each way, for each connection.
const BUFFER: usize = 256 << 10;
/// Probing finds connections that the guest forgot without a word.
const KEEP_ALIVE: smoltcp::time::Duration = smoltcp::time::Duration::from_secs(60);

pub struct Connection {
    pub far: Far,
    pub token: Token,
    phase: Phase,
    /// Whether it has news since it was last advanced.
    pub stirred: bool,
    /// Readiness is edge-triggered, so it is remembered until a read would block.
    pub readable: bool,
}

pub enum Far {
    Host(TcpStream),
    NameServer(Dialogue),
}

enum Phase {
    Connecting { syn: Vec<u8> },
    Open(Relay),
}

struct Relay {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    due: Option<Instant>,
    guest_finished: bool,
}

impl Connection {
    pub fn new(far: Far, token: Token, syn: &[u8]) -> Self {
        let (stirred, phase) =
            (matches!(far, Far::NameServer(_)), Phase::Connecting { syn: syn.into() });
        Self { far, token, phase, stirred, readable: false }
    }

    pub fn on_packet(&mut self, packet: &[u8], engine: &mut Engine, link: &mut Link) {
        self.stirred = true;
        if let Phase::Open(relay) = &mut self.phase {
            engine.deliver(packet, &mut relay.sockets, link);
        }
    }

    pub fn due(&self) -> Option<Instant> {
        if let Phase::Open(relay) = &self.phase { relay.due } else { None }
    }

    pub fn pass_on_question(&mut self, names: &mut Names, context: &mut Context) {
        let Far::NameServer(dialogue) = &mut self.far else { return };
        match dialogue.question().map(|question| Query::parse(&question)) {
            Some(Some(query)) => names.on_query(query, Asker::Connection(self.token), context),
            // Clients take an empty reply for the failure that it is.
            Some(None) => names.replies.push((self.token, Vec::new())),
            None => {}
        }
    }

    /// False once the connection is over.
    pub fn advance(&mut self, remote: SocketAddrV4, engine: &mut Engine, link: &mut Link) -> bool {
        if let Phase::Connecting { syn } = &self.phase {
            let mut failed = false;
            if let Far::Host(host) = &self.far {
                failed = !matches!(host.take_error(), Ok(None));
                if !failed && host.peer_addr().is_err() {
                    return true;
                }
            }
            let Some(mut relay) = (!failed).then(|| Relay::listen(remote)).flatten() else {
                engine.reset(syn, link);
                return false;
            };
            engine.deliver(syn, &mut relay.sockets, link);
            self.phase = Phase::Open(relay);
        }
        let Phase::Open(relay) = &mut self.phase else { return true };

        let socket = relay.sockets.get_mut::<Socket>(relay.handle);
        self.readable |= matches!(self.far, Far::NameServer(_));
        if !relay.guest_finished
            && matches!(socket.state(), State::Listen | State::Closed)
            && socket.recv_queue() == 0
        {
            self.far.reset_on_close();
            socket.abort();
        } else if to_host(socket, &mut self.far, &mut relay.guest_finished)
            .and_then(|()| to_guest(socket, &mut self.far, &mut self.readable))
            .is_err()
        {
            socket.abort();
            relay.guest_finished = true;
        }
        let now = engine.now();
        engine.interface.poll(now, &mut Port { link, incoming: None }, &mut relay.sockets);
        relay.due = engine.interface.poll_at(now, &relay.sockets);

        let socket = relay.sockets.get::<Socket>(relay.handle);
        let unsent = relay.due.is_some_and(|due| due <= now);
        match socket.state() {
            State::Closed => unsent,
            State::TimeWait => unsent || !relay.guest_finished,
            _ => true,
        }
    }
}

impl Relay {
    fn listen(remote: SocketAddrV4) -> Option<Self> {
        let mut socket =
            Socket::new(SocketBuffer::new(vec![0; BUFFER]), SocketBuffer::new(vec![0; BUFFER]));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(KEEP_ALIVE));
        socket.listen(remote).ok()?;
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(socket);
        Some(Self { sockets, handle, due: None, guest_finished: false })
    }
}

impl Far {
    /// For a connection that the guest dropped. Its peer would otherwise take a cut stream for a whole one.
    pub fn reset_on_close(&self) {
        if let Self::Host(host) = self {
            _ = sockopt::set_socket_linger(host, Some(Duration::ZERO));
        }
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Host(host) => host.read(buffer),
            Self::NameServer(dialogue) => dialogue.read(buffer),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Host(host) => host.write(bytes),
            Self::NameServer(dialogue) => dialogue.write(bytes),
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Host(host) => host.shutdown(Shutdown::Write)?,
            Self::NameServer(dialogue) => dialogue.finish(),
        }
        Ok(())
    }
}

/// How much moved, or none if the call would block.
fn moved(result: io::Result<usize>) -> (usize, io::Result<Option<usize>>) {
    match result {
        Ok(count) => (count, Ok(Some(count))),
        Err(error) if error.kind() == ErrorKind::WouldBlock => (0, Ok(None)),
        Err(error) => (0, Err(error)),
    }
}

fn to_host(socket: &mut Socket, far: &mut Far, finished: &mut bool) -> io::Result<()> {
    while socket.can_recv() {
        if socket.recv(|data| moved(far.write(data))).map_err(io::Error::other)??.is_none() {
            return Ok(());
        }
    }
    if !*finished
        && matches!(
            socket.state(),
            State::CloseWait | State::LastAck | State::Closing | State::TimeWait
        )
    {
        *finished = true;
        far.finish()?;
    }
    Ok(())
}

fn to_guest(socket: &mut Socket, far: &mut Far, readable: &mut bool) -> io::Result<()> {
    while *readable && socket.can_send() {
        match socket.send(|room| moved(far.read(room))).map_err(io::Error::other)?? {
            None => *readable = false,
            Some(0) => socket.close(),
            Some(_) => {}
        }
    }
    Ok(())
}
