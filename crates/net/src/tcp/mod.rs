//! Joins each of the guest's TCP connections to a host socket, or to its name server.
//!
//! The guest's SYN is held until the host's `connect` ends, so that a refusal reaches it as one.

mod connection;

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::time::Duration;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Token};
use smoltcp::iface::{self, Interface, SocketSet};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr, Ipv4Packet, TcpPacket};

use self::connection::{Connection, Far};
use crate::GATEWAY;
use crate::dialogue::Dialogue;
use crate::link::{Link, Port};
use crate::names::{NAME_SERVER, Names};
use crate::stack::Context;

const MAX_CONNECTIONS: usize = 512;
/// Room for the longest IP and TCP headers.
const MAX_SYN: u16 = 120;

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
            return connection.on_packet(bytes, &mut self.engine, &mut context.link);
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
        Some(Connection::new(far, token, syn))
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
