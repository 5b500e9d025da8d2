//! Joins each of the guest's TCP connections to a host socket, or to its name server.
//!
//! The guest's SYN is held until the host's `connect` ends, so that a refusal reaches it as one.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddrV4};
use std::time::Duration;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Token};
use rustix::net::sockopt;
use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr, Ipv4Packet, TcpPacket};

use crate::GATEWAY;
use crate::dialogue::Dialogue;
use crate::dns::Query;
use crate::link::{Link, Port};
use crate::names::{Asker, NAME_SERVER, Names};
use crate::stack::Context;

const MAX_CONNECTIONS: usize = 512;
/// Each way, for each connection.
const BUFFER: usize = 256 << 10;
/// Room for the longest IP and TCP headers.
const MAX_SYN: u16 = 120;
/// Probing finds connections that the guest forgot without a word.
const KEEP_ALIVE: smoltcp::time::Duration = smoltcp::time::Duration::from_secs(60);

/// The guest's port, and the address it asked for.
type Key = (u16, SocketAddrV4);

pub(crate) struct Tcp {
    engine: Engine,
    connections: HashMap<Key, Connection>,
    keys: HashMap<Token, Key>,
}

/// smoltcp on a monotonic clock. Each connection has a socket set of its own, so no packet costs a search.
struct Engine {
    interface: Interface,
    started: std::time::Instant,
}

struct Connection {
    far: Far,
    token: Token,
    phase: Phase,
    /// Whether it has news since it was last advanced.
    stirred: bool,
    /// Readiness is edge-triggered, so it is remembered until a read would block.
    readable: bool,
}

enum Far {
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

impl Engine {
    fn now(&self) -> Instant {
        Instant::ZERO + self.started.elapsed().into()
    }

    fn deliver(&mut self, packet: &[u8], sockets: &mut SocketSet, link: &mut Link) {
        self.interface.poll_ingress_single(
            self.now(),
            &mut Port { link, incoming: Some(packet) },
            sockets,
        );
    }

    /// A segment that finds no socket is answered with a reset.
    fn reset(&mut self, packet: &[u8], link: &mut Link) {
        self.deliver(packet, &mut SocketSet::new(Vec::new()), link);
    }
}

impl Tcp {
    pub fn new(link: &mut Link) -> Self {
        let mut config = iface::Config::new(HardwareAddress::Ip);
        config.random_seed = fastrand::u64(..);
        let mut interface =
            Interface::new(config, &mut Port { link, incoming: None }, Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(GATEWAY.into(), 24)]));
        interface.set_any_ip(true);
        Self {
            engine: Engine { interface, started: std::time::Instant::now() },
            connections: HashMap::new(),
            keys: HashMap::new(),
        }
    }

    pub fn on_packet(&mut self, packet: &Ipv4Packet<&[u8]>, context: &mut Context) {
        let Ok(segment) = TcpPacket::new_checked(packet.payload()) else { return };
        let bytes = &packet.clone().into_inner()[..packet.total_len().into()];
        let key = (segment.src_port(), SocketAddrV4::new(packet.dst_addr(), segment.dst_port()));
        if let Some(connection) = self.connections.get_mut(&key) {
            connection.stirred = true;
            if let Phase::Open(relay) = &mut connection.phase {
                self.engine.deliver(bytes, &mut relay.sockets, &mut context.link);
            }
            return;
        }
        let opens =
            segment.syn() && !segment.ack() && !segment.rst() && packet.total_len() <= MAX_SYN;
        match opens.then(|| self.connect(key.1, bytes, context)).flatten() {
            Some(connection) => {
                self.keys.insert(connection.token, key);
                self.connections.insert(key, connection);
            }
            None => self.engine.reset(bytes, &mut context.link),
        }
    }

    fn connect(
        &self,
        remote: SocketAddrV4,
        syn: &[u8],
        context: &mut Context,
    ) -> Option<Connection> {
        let target = match remote {
            NAME_SERVER => remote,
            _ => context.gate.admit("TCP", remote)?,
        };
        if self.connections.len() >= MAX_CONNECTIONS {
            context.gate.deny(
                format_args!("TCP to {target}"),
                format_args!("the VM has {MAX_CONNECTIONS} connections open"),
            );
            return None;
        }
        let (far, token) = if remote == NAME_SERVER {
            (Far::NameServer(Dialogue::default()), context.token())
        } else {
            let mut host = TcpStream::connect(target.into()).ok()?;
            host.set_nodelay(true).ok()?;
            let token = context.watch(&mut host, Interest::READABLE | Interest::WRITABLE).ok()?;
            (Far::Host(host), token)
        };
        Some(Connection {
            stirred: matches!(far, Far::NameServer(_)),
            far,
            token,
            phase: Phase::Connecting { syn: syn.to_vec() },
            readable: false,
        })
    }

    pub fn forget(&mut self) {
        self.keys.clear();
        self.connections.drain().for_each(|(_, connection)| connection.far.reset_on_close());
    }

    fn connection(&mut self, token: Token) -> Option<&mut Connection> {
        self.connections.get_mut(self.keys.get(&token)?)
    }

    pub fn on_ready(&mut self, event: &Event) {
        if let Some(connection) = self.connection(event.token()) {
            connection.stirred = true;
            connection.readable |=
                event.is_readable() || event.is_read_closed() || event.is_error();
        }
    }

    /// Moves whatever can move, and says how soon to be called again.
    pub fn advance(&mut self, names: &mut Names, context: &mut Context) -> Option<Duration> {
        for (token, reply) in names.replies.drain(..) {
            if let Some(Connection { far: Far::NameServer(dialogue), stirred, .. }) =
                self.connection(token)
            {
                dialogue.answer(&reply);
                *stirred = true;
            }
        }
        let now = self.engine.now();
        self.connections.retain(|key, connection| {
            let wanted = std::mem::take(&mut connection.stirred)
                || connection.due().is_some_and(|due| due <= now);
            let alive = !wanted || connection.advance(key.1, &mut self.engine, &mut context.link);
            if alive && wanted {
                connection.pass_on_question(names, context);
            }
            if !alive {
                self.keys.remove(&connection.token);
            }
            alive
        });
        // No timer can be served until the link has room, and that is an event.
        let due = self
            .connections
            .values()
            .filter_map(Connection::due)
            .min()
            .filter(|_| !context.link.is_blocked())?;
        Some((due.max(now) - now).into())
    }
}

impl Connection {
    fn due(&self) -> Option<Instant> {
        if let Phase::Open(relay) = &self.phase { relay.due } else { None }
    }

    fn pass_on_question(&mut self, names: &mut Names, context: &mut Context) {
        let Far::NameServer(dialogue) = &mut self.far else { return };
        match dialogue.question().map(|question| Query::parse(&question)) {
            Some(Some(query)) => names.on_query(query, Asker::Connection(self.token), context),
            // Clients take an empty reply for the failure that it is.
            Some(None) => names.replies.push((self.token, Vec::new())),
            None => {}
        }
    }

    /// False once the connection is over.
    fn advance(&mut self, remote: SocketAddrV4, engine: &mut Engine, link: &mut Link) -> bool {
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
    fn reset_on_close(&self) {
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
