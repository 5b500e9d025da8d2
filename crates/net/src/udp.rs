//! Relays the guest's datagrams through connected sockets.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Interest, Token};
use smoltcp::wire::Icmpv4DstUnreachable::PortUnreachable;
use smoltcp::wire::{Ipv4Packet, UdpPacket};

use crate::context::{BURST, Context};
use crate::dns::{Client, Forwarder, NAME_SERVER, Query};
use crate::link::{self, MAX_DATAGRAM};

const MAX_FLOWS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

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
    last_used: Instant,
}

impl Udp {
    pub fn on_packet(
        &mut self,
        packet: &Ipv4Packet<&[u8]>,
        dns: &mut Forwarder,
        context: &mut Context,
    ) {
        let Ok(datagram) = UdpPacket::new_checked(packet.payload()) else { return };
        let guest_port = datagram.src_port();
        let remote = SocketAddrV4::new(packet.dst_addr(), datagram.dst_port());
        if remote == NAME_SERVER {
            if let Some(query) = Query::parse(datagram.payload()) {
                dns.on_query(query, Client::Udp { guest_port }, context);
            }
            return;
        }
        let quote = link::quote(packet);
        let Some(flow) = self.find_or_open(guest_port, remote, quote, context) else {
            return context.link.send_unreachable(PortUnreachable, quote);
        };
        flow.last_used = Instant::now();
        // A full socket drops the datagram, as a router would.
        if let Err(error) = flow.socket.send(datagram.payload())
            && error.kind() != ErrorKind::WouldBlock
        {
            context.link.send_unreachable(PortUnreachable, quote);
        }
    }

    fn find_or_open(
        &mut self,
        guest_port: u16,
        remote: SocketAddrV4,
        quote: &[u8],
        context: &mut Context,
    ) -> Option<&mut Flow> {
        let mut flows = self.flows.iter();
        let known = flows.find(|(_, flow)| flow.guest_port == guest_port && flow.remote == remote);
        if let Some((&token, _)) = known {
            return self.flows.get_mut(&token);
        }
        let target = context.firewall.admit("UDP", remote)?;
        if self.flows.len() >= MAX_FLOWS {
            let (&longest_idle, _) = self.flows.iter().min_by_key(|(_, flow)| flow.last_used)?;
            self.flows.remove(&longest_idle);
        }
        let (socket, token) = context.connect_udp(target.into()).ok()?;
        let quote = quote.to_vec();
        let flow = Flow { socket, guest_port, remote, quote, last_used: Instant::now() };
        Some(self.flows.entry(token).or_insert(flow))
    }

    pub fn on_ready(&mut self, token: Token, context: &mut Context, buffer: &mut [u8]) {
        let Some(flow) = self.flows.get_mut(&token) else { return };
        flow.last_used = Instant::now();
        for _ in 0..BURST {
            match flow.socket.recv(buffer) {
                // The link has no fragments, and a part of a datagram must not pass for all of it.
                Ok(length) if length > MAX_DATAGRAM => {}
                Ok(length) => {
                    context.link.send_udp(flow.remote, flow.guest_port, &buffer[..length])
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => context.link.send_unreachable(PortUnreachable, &flow.quote),
            }
        }
        // Registering again reports what is left as a new event.
        _ = context.registry.reregister(&mut flow.socket, token, Interest::READABLE);
    }

    /// Ends idle flows, and says how soon to be called again.
    pub fn expire(&mut self) -> Option<Duration> {
        let now = Instant::now();
        self.flows.retain(|_, flow| now < flow.last_used + IDLE_TIMEOUT);
        self.flows.values().map(|flow| flow.last_used + IDLE_TIMEOUT - now).min()
    }
}
