//! Joins each of the guest's TCP connections to a host socket, or to its name server.

mod connection;
mod guest_end;
mod interface;
mod peer;

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::time::Duration;

use mio::Token;
use mio::event::Event;
use smoltcp::wire::{Ipv4Packet, TcpPacket};

use self::connection::{Connection, Endpoints, Status};
use self::interface::Interface;
use self::peer::Peer;
use crate::context::Context;
use crate::dns::{Client, DnsStream, Forwarder, NAME_SERVER, Query};
use crate::link::Link;

const MAX_CONNECTIONS: usize = 512;
/// Room for the longest IP and TCP headers.
const MAX_SYN: u16 = 120;

pub(crate) struct Tcp {
    interface: Interface,
    connections: HashMap<Token, Connection>,
    /// The latest connection between each pair of endpoints. An older one may still be draining.
    tokens: HashMap<Endpoints, Token>,
}

impl Tcp {
    pub fn new(link: &mut Link) -> Self {
        Self {
            interface: Interface::new(link),
            connections: HashMap::new(),
            tokens: HashMap::new(),
        }
    }

    pub fn on_packet(&mut self, packet: &Ipv4Packet<&[u8]>, context: &mut Context) {
        let Ok(segment) = TcpPacket::new_checked(packet.payload()) else { return };
        let bytes = &packet.clone().into_inner()[..packet.total_len().into()];
        let remote = SocketAddrV4::new(packet.dst_addr(), segment.dst_port());
        let endpoints = Endpoints { guest_port: segment.src_port(), remote };
        let is_syn =
            segment.syn() && !segment.ack() && !segment.rst() && packet.total_len() <= MAX_SYN;

        if let Some(token) = self.tokens.get(&endpoints)
            && let Some(connection) = self.connections.get_mut(token)
        {
            if !is_syn || segment.seq_number() == connection.first_sequence_number {
                return connection.on_packet(bytes, &mut self.interface, &mut context.link);
            }
            connection.detach_guest();
        }
        if is_syn && let Some((peer, token)) = self.connect(remote, context) {
            let connection = Connection::new(endpoints, segment.seq_number(), bytes, peer);
            self.connections.insert(token, connection);
            self.tokens.insert(endpoints, token);
        } else {
            self.interface.refuse(bytes, &mut context.link);
        }
    }

    fn connect(&mut self, remote: SocketAddrV4, context: &mut Context) -> Option<(Peer, Token)> {
        let target = match remote {
            NAME_SERVER => remote,
            _ => context.firewall.admit("TCP", remote)?,
        };
        if self.connections.len() >= MAX_CONNECTIONS && !self.evict_one(&mut context.link) {
            context.firewall.log.record(
                format_args!("TCP to {target}"),
                format_args!("the VM has {MAX_CONNECTIONS} connections open"),
            );
            return None;
        }
        if remote == NAME_SERVER {
            return Some((Peer::NameServer(DnsStream::default()), context.new_token()));
        }
        let (socket, token) = context.connect_tcp(target.into()).ok()?;
        Some((Peer::host(socket).ok()?, token))
    }

    /// Drops a connection that the guest has closed and its peer has not, if there is one. TCP does
    /// not say whether the guest still reads, so it is the one that has been idle for longest.
    fn evict_one(&mut self, link: &mut Link) -> bool {
        let connections = self.connections.iter();
        let closed = connections.filter(|(_, connection)| connection.upload_is_complete());
        let Some((&token, _)) = closed.min_by_key(|(_, connection)| connection.last_active) else {
            return false;
        };
        if let Some(connection) = self.remove(token) {
            connection.abort(&mut self.interface, link);
        }
        true
    }

    fn remove(&mut self, token: Token) -> Option<Connection> {
        let connection = self.connections.remove(&token)?;
        if self.tokens.get(&connection.endpoints) == Some(&token) {
            self.tokens.remove(&connection.endpoints);
        }
        Some(connection)
    }

    /// Resets every connection at the peer's end, even one whose upload is complete.
    pub fn reset_all(self) {
        for connection in self.connections.into_values() {
            _ = connection.peer.reset_on_close();
        }
    }

    pub fn on_ready(&mut self, event: &Event) {
        if let Some(connection) = self.connections.get_mut(&event.token()) {
            connection.has_events = true;
            connection.peer_readable |=
                event.is_readable() || event.is_read_closed() || event.is_error();
        }
    }

    /// Moves whatever can move, and says how soon to be called again.
    pub fn advance(&mut self, dns: &mut Forwarder, context: &mut Context) -> Option<Duration> {
        for (token, reply) in dns.tcp_replies.drain(..) {
            if let Some(connection) = self.connections.get_mut(&token)
                && let Peer::NameServer(stream) = &mut connection.peer
            {
                stream.set_reply(&reply);
                connection.has_events = true;
            }
        }

        let now = self.interface.now();
        let mut over = Vec::new();
        for (&token, connection) in &mut self.connections {
            if std::mem::take(&mut connection.has_events) {
                connection.last_active = now;
            } else if connection.next_timer().is_none_or(|timer| timer > now) {
                continue;
            }
            if connection.advance(&mut self.interface, &mut context.link) == Status::Over {
                over.push(token);
            } else if let Peer::NameServer(stream) = &mut connection.peer {
                forward_query(stream, token, dns, context);
            }
        }
        for token in over {
            self.remove(token);
        }

        // No timer can be served until the link has room, and that is an event.
        if context.link.is_blocked() {
            return None;
        }
        let next_timer = self.connections.values().filter_map(Connection::next_timer).min()?;
        Some((next_timer.max(now) - now).into())
    }
}

fn forward_query(stream: &mut DnsStream, token: Token, dns: &mut Forwarder, context: &mut Context) {
    let Some(message) = stream.next_query() else { return };
    match Query::parse(&message) {
        Some(query) => dns.on_query(query, Client::Tcp(token), context),
        // Clients take an empty reply for the failure that it is.
        None => dns.tcp_replies.push((token, Vec::new())),
    }
}
