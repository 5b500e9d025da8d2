//! The event loop, which hands each packet from the guest and each ready socket to its protocol.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};
use serde::{Deserialize, Serialize};
use smoltcp::wire::{Icmpv4DstUnreachable, IpProtocol, Ipv4Packet};

use crate::context::{BURST, Context, LINK_TOKEN};
use crate::dns::Forwarder;
use crate::firewall::Firewall;
use crate::link::{self, Link, Received};
use crate::policy::Policy;
use crate::tcp::Tcp;
use crate::udp::Udp;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub policy: Policy,
    /// The host's name servers, in order of preference.
    pub resolvers: Vec<SocketAddr>,
}

/// The guest's connections, flows and look-ups. A rewind replaces them all.
struct Protocols {
    tcp: Tcp,
    udp: Udp,
    dns: Forwarder,
}

/// Serves the guest on `link` until the other end closes it. Denials go to `log`, at a bounded rate.
pub fn run(link: OwnedFd, config: Config, log: impl Write + 'static) -> io::Result<()> {
    let mut poll = Poll::new()?;
    let registry = poll.registry().try_clone()?;
    let both_ways = Interest::READABLE | Interest::WRITABLE;
    registry.register(&mut SourceFd(&link.as_raw_fd()), LINK_TOKEN, both_ways)?;
    let firewall = Firewall::new(config.policy, Box::new(log));
    let mut context = Context::new(Link::new(link)?, firewall, registry);
    let mut protocols = Protocols::new(&config.resolvers, &mut context);
    let mut events = Events::with_capacity(256);
    let mut buffer = vec![0; link::MAX_MESSAGE];
    loop {
        context.link.flush();
        let mut link_is_drained = false;
        for _ in 0..BURST {
            match context.link.receive(&mut buffer)? {
                Received::Packet(packet) => protocols.on_packet(&packet, &mut context),
                Received::Handled => {}
                Received::Rewound(marker) => {
                    protocols.tcp.reset_all();
                    protocols = Protocols::new(&config.resolvers, &mut context);
                    context.firewall.forget_resolved_names();
                    context.link.acknowledge_rewind(marker);
                }
                Received::Nothing => {
                    link_is_drained = true;
                    break;
                }
                Received::Closed => {
                    // The guest's last packets may have completed an upload.
                    protocols.advance(&mut context);
                    return Ok(());
                }
            }
        }
        let next_timer = protocols.advance(&mut context);
        let timeout = if link_is_drained { next_timer } else { Some(Duration::ZERO) };
        match poll.poll(&mut events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        for event in &events {
            protocols.on_ready(event, &mut context, &mut buffer);
        }
    }
}

impl Protocols {
    fn new(resolvers: &[SocketAddr], context: &mut Context) -> Self {
        Self {
            tcp: Tcp::new(&mut context.link),
            udp: Udp::default(),
            dns: Forwarder::new(resolvers.to_vec()),
        }
    }

    fn on_packet(&mut self, packet: &Ipv4Packet<&[u8]>, context: &mut Context) {
        match packet.next_header() {
            IpProtocol::Tcp => self.tcp.on_packet(packet, context),
            IpProtocol::Udp => self.udp.on_packet(packet, &mut self.dns, context),
            other => {
                let what = format_args!("{other} to {}", packet.dst_addr());
                context.firewall.log.record(what, "only TCP and UDP are carried");
                let reason = Icmpv4DstUnreachable::CommProhibited;
                context.link.send_unreachable(reason, link::quote(packet));
            }
        }
    }

    fn on_ready(&mut self, event: &Event, context: &mut Context, buffer: &mut [u8]) {
        self.tcp.on_ready(event);
        self.udp.on_ready(event.token(), context, buffer);
        self.dns.on_ready(event.token(), context, buffer);
    }

    /// Moves whatever can move, and says how soon to be called again.
    fn advance(&mut self, context: &mut Context) -> Option<Duration> {
        let timers =
            [self.tcp.advance(&mut self.dns, context), self.dns.expire(context), self.udp.expire()];
        timers.into_iter().flatten().min()
    }
}
