//! Relays the guest's datagrams through connected sockets.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Interest, Token};
use smoltcp::wire::{Icmpv4DstUnreachable, Ipv4Packet, UdpPacket};

use crate::dns::Query;
use crate::link::{self, MAX_DATAGRAM};
use crate::names::{Asker, NAME_SERVER, Names};
use crate::stack::{BURST, Context};

const MAX_FLOWS: usize = 256;
const IDLE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Udp {
    flows: HashMap<Token, Flow>,
}

struct Flow {
    socket: UdpSocket,
    guest_port: u16,
    remote: SocketAddrV4,
    /// The start of the guest's first packet, for reporting an error.
    quote: Vec<u8>,
    used: Instant,
}

impl Udp {
    pub fn forget(&mut self) {
        self.flows.clear();
    }

    pub fn on_packet(
        &mut self,
        packet: &Ipv4Packet<&[u8]>,
        names: &mut Names,
        context: &mut Context,
    ) {
        let Ok(datagram) = UdpPacket::new_checked(packet.payload()) else { return };
        let (guest_port, remote) =
            (datagram.src_port(), SocketAddrV4::new(packet.dst_addr(), datagram.dst_port()));
        if remote == NAME_SERVER {
            let Some(query) = Query::parse(datagram.payload()) else { return };
            return names.on_query(query, Asker::Datagram { guest_port }, context);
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
        }
    }

    /// Ends idle flows, and says how soon to be called again.
    pub fn expire(&mut self) -> Option<Duration> {
        let now = Instant::now();
        self.flows.retain(|_, flow| now < flow.used + IDLE);
        self.flows.values().map(|flow| flow.used + IDLE - now).min()
    }
}

pub(crate) fn connect(target: SocketAddr, context: &mut Context) -> io::Result<(UdpSocket, Token)> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let mut socket = UdpSocket::bind((any, 0).into())?;
    socket.connect(target)?;
    let token = context.watch(&mut socket, Interest::READABLE)?;
    Ok((socket, token))
}
