//! Relays the guest's datagrams, and its questions to the host's name servers, through connected sockets.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Interest, Token};
use simple_dns::RCODE;
use smoltcp::wire::{Icmpv4DstUnreachable, Ipv4Packet, UdpPacket};

use crate::GATEWAY;
use crate::dns::Query;
use crate::link::{self, MAX_DATAGRAM};
use crate::stack::{BURST, Context};

const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);
const MAX_FLOWS: usize = 256;
const MAX_LOOKUPS: usize = 128;
const IDLE: Duration = Duration::from_secs(120);
const RESOLVER_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Udp {
    resolvers: Vec<SocketAddr>,
    flows: HashMap<Token, Flow>,
    lookups: HashMap<Token, Lookup>,
}

struct Flow {
    socket: UdpSocket,
    guest_port: u16,
    remote: SocketAddrV4,
    /// The start of the guest's first packet, for reporting an error.
    quote: Vec<u8>,
    used: Instant,
}

struct Lookup {
    socket: UdpSocket,
    guest_port: u16,
    query: Query,
    resolver: usize,
    deadline: Instant,
}

impl Udp {
    pub fn new(resolvers: Vec<SocketAddr>) -> Self {
        Self { resolvers, flows: HashMap::new(), lookups: HashMap::new() }
    }

    pub fn forget(&mut self) {
        self.flows.clear();
        self.lookups.clear();
    }

    pub fn on_packet(&mut self, packet: &Ipv4Packet<&[u8]>, context: &mut Context) {
        let Ok(datagram) = UdpPacket::new_checked(packet.payload()) else { return };
        let (guest_port, remote) =
            (datagram.src_port(), SocketAddrV4::new(packet.dst_addr(), datagram.dst_port()));
        if remote == NAME_SERVER {
            let Some(query) = Query::parse(datagram.payload()) else { return };
            return match query.answer_locally(&mut context.gate) {
                Some(reply) => context.link.send_udp(NAME_SERVER, guest_port, &reply),
                None => self.ask(query, guest_port, 0, context),
            };
        }
        let known = self
            .flows
            .iter()
            .find(|(_, flow)| (flow.guest_port, flow.remote) == (guest_port, remote))
            .map(|(&token, _)| token);
        let flow = known
            .or_else(|| self.open(guest_port, remote, link::quote(packet), context))
            .and_then(|token| self.flows.get_mut(&token));
        let sent = flow.is_some_and(|flow| {
            flow.used = Instant::now();
            flow.socket
                .send(datagram.payload())
                .map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |_| true)
        });
        if !sent {
            context
                .link
                .send_unreachable(Icmpv4DstUnreachable::PortUnreachable, link::quote(packet));
        }
    }

    fn open(
        &mut self,
        guest_port: u16,
        remote: SocketAddrV4,
        quote: &[u8],
        context: &mut Context,
    ) -> Option<Token> {
        let target = context.gate.admit("UDP", remote)?;
        if self.flows.len() >= MAX_FLOWS {
            let stalest = *self.flows.iter().min_by_key(|(_, flow)| flow.used)?.0;
            self.flows.remove(&stalest);
        }
        let (socket, token) = connect(target.into(), context).ok()?;
        self.flows.insert(
            token,
            Flow { socket, guest_port, remote, quote: quote.to_vec(), used: Instant::now() },
        );
        Some(token)
    }

    /// Puts the question to the first resolver that takes it, starting from number `first`.
    fn ask(&mut self, query: Query, guest_port: u16, first: usize, context: &mut Context) {
        if self.lookups.len() < MAX_LOOKUPS {
            for (resolver, &address) in self.resolvers.iter().enumerate().skip(first) {
                if let Ok((socket, token)) = connect(address, context)
                    && socket.send(&query.upstream()).is_ok()
                {
                    self.lookups.insert(
                        token,
                        Lookup {
                            socket,
                            guest_port,
                            query,
                            resolver,
                            deadline: Instant::now() + RESOLVER_PATIENCE,
                        },
                    );
                    return;
                }
            }
        }
        context.link.send_udp(NAME_SERVER, guest_port, &query.reply(RCODE::ServerFailure, &[]));
    }

    pub fn on_ready(&mut self, token: Token, context: &mut Context, buffer: &mut [u8]) {
        let buffer = &mut buffer[..MAX_DATAGRAM];
        if let Some(flow) = self.flows.get_mut(&token) {
            flow.used = Instant::now();
            for _ in 0..BURST {
                match flow.socket.recv(buffer) {
                    Ok(length) => {
                        context.link.send_udp(flow.remote, flow.guest_port, &buffer[..length])
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                    Err(_) => context
                        .link
                        .send_unreachable(Icmpv4DstUnreachable::PortUnreachable, &flow.quote),
                }
            }
            // Registering again reports what is left as a new event.
            let _ = context.registry.reregister(&mut flow.socket, token, Interest::READABLE);
        } else if let Some(lookup) = self.lookups.remove(&token) {
            let received = lookup.socket.recv(buffer);
            if received.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                self.lookups.insert(token, lookup);
                return;
            }
            match received
                .ok()
                .and_then(|length| lookup.query.relay(&buffer[..length], &mut context.gate))
            {
                Some(reply) => context.link.send_udp(NAME_SERVER, lookup.guest_port, &reply),
                None => self.ask(lookup.query, lookup.guest_port, lookup.resolver + 1, context),
            }
        }
    }

    /// Ends idle flows, gives up on silent resolvers, and says how soon to be called again.
    pub fn expire(&mut self, context: &mut Context) -> Option<Duration> {
        let now = Instant::now();
        self.flows.retain(|_, flow| now < flow.used + IDLE);
        for (_, lookup) in
            self.lookups.extract_if(|_, lookup| lookup.deadline <= now).collect::<Vec<_>>()
        {
            self.ask(lookup.query, lookup.guest_port, lookup.resolver + 1, context);
        }
        let deadlines = self
            .flows
            .values()
            .map(|flow| flow.used + IDLE)
            .chain(self.lookups.values().map(|lookup| lookup.deadline));
        deadlines.min().map(|deadline| deadline - now)
    }
}

fn connect(target: SocketAddr, context: &mut Context) -> io::Result<(UdpSocket, Token)> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let mut socket = UdpSocket::bind((any, 0).into())?;
    socket.connect(target)?;
    let token = context.watch(&mut socket, Interest::READABLE)?;
    Ok((socket, token))
}
