//! The event loop, which hands each packet from the guest and each ready socket to its protocol.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use serde::{Deserialize, Serialize};
use smoltcp::wire::{Icmpv4DstUnreachable, IpProtocol};

use crate::gate::Gate;
use crate::link::{self, Link, Received};
use crate::names::Names;
use crate::policy::Policy;
use crate::tcp::Tcp;
use crate::udp::Udp;

const LINK: Token = Token(0);
/// How many packets one source may deliver before the others get a turn.
pub(crate) const BURST: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub policy: Policy,
    /// The host's name servers, in order of preference.
    pub resolvers: Vec<SocketAddr>,
}

/// What the protocols share.
pub(crate) struct Context {
    pub link: Link,
    pub gate: Gate,
    pub registry: Registry,
    last_token: usize,
}

impl Context {
    /// Tokens are never reused, so a late event finds nothing.
    pub fn token(&mut self) -> Token {
        self.last_token += 1;
        Token(self.last_token)
    }

    pub fn watch(
        &mut self,
        socket: &mut impl mio::event::Source,
        interest: Interest,
    ) -> io::Result<Token> {
        let token = self.token();
        self.registry.register(socket, token, interest).map(|()| token)
    }
}

/// Serves the guest on `link` until the other end closes it. Denials go to `log`, at a bounded rate.
pub fn run(link: OwnedFd, config: Config, log: impl Write + 'static) -> io::Result<()> {
    let mut poll = Poll::new()?;
    poll.registry().register(
        &mut SourceFd(&link.as_raw_fd()),
        LINK,
        Interest::READABLE | Interest::WRITABLE,
    )?;
    let mut context = Context {
        link: Link::new(link)?,
        gate: Gate::new(config.policy, Box::new(log)),
        registry: poll.registry().try_clone()?,
        last_token: LINK.0,
    };
    let mut tcp = Tcp::new(&mut context.link);
    let mut udp = Udp::default();
    let mut names = Names::new(config.resolvers);
    let mut events = Events::with_capacity(256);
    let mut buffer = vec![0; link::MAX_MESSAGE];
    loop {
        context.link.flush();
        let mut drained = false;
        for _ in 0..BURST {
            match context.link.receive(&mut buffer)? {
                Received::Packet(packet) => match packet.next_header() {
                    IpProtocol::Tcp => tcp.on_packet(&packet, &mut context),
                    IpProtocol::Udp => udp.on_packet(&packet, &mut names, &mut context),
                    other => {
                        context.gate.deny(
                            format_args!("{other} to {}", packet.dst_addr()),
                            "only TCP and UDP are carried",
                        );
                        context.link.send_unreachable(
                            Icmpv4DstUnreachable::CommProhibited,
                            link::quote(&packet),
                        );
                    }
                },
                Received::Handled => {}
                Received::Rewound(marker) => {
                    tcp.forget();
                    udp.forget();
                    names.forget();
                    context.gate.forget();
                    context.link.acknowledge_rewind(marker);
                }
                Received::Nothing => {
                    drained = true;
                    break;
                }
                Received::Closed => return Ok(()),
            }
        }
        let waits = [
            tcp.advance(&mut names, &mut context),
            names.expire(&mut context),
            udp.expire(),
            (!drained).then_some(Duration::ZERO),
        ];
        match poll.poll(&mut events, waits.into_iter().flatten().min()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        for event in &events {
            tcp.on_ready(event);
            udp.on_ready(event.token(), &mut context, &mut buffer);
            names.on_ready(event.token(), &mut context, &mut buffer);
        }
    }
}
