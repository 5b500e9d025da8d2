//! What the protocols share: the link to the guest, the firewall, and the event loop's registry.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use mio::net::{TcpStream, UdpSocket};
use mio::{Interest, Registry, Token};

use crate::firewall::Firewall;
use crate::link::Link;

pub(crate) const LINK_TOKEN: Token = Token(0);
/// How many packets one source may deliver before the others get a turn.
pub(crate) const BURST: usize = 64;

pub(crate) struct Context {
    pub link: Link,
    pub firewall: Firewall,
    pub registry: Registry,
    last_token: Token,
}

impl Context {
    pub fn new(link: Link, firewall: Firewall, registry: Registry) -> Self {
        Self { link, firewall, registry, last_token: LINK_TOKEN }
    }

    /// Tokens are never reused, so a late event finds nothing.
    pub fn new_token(&mut self) -> Token {
        self.last_token.0 += 1;
        self.last_token
    }

    /// Starts to connect. An event with the token says when that has ended.
    pub fn connect_tcp(&mut self, target: SocketAddr) -> io::Result<(TcpStream, Token)> {
        let mut socket = TcpStream::connect(target)?;
        let token = self.new_token();
        self.registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok((socket, token))
    }

    pub fn connect_udp(&mut self, target: SocketAddr) -> io::Result<(UdpSocket, Token)> {
        let any_address = match target {
            SocketAddr::V4(_) => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
            SocketAddr::V6(_) => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        };
        let mut socket = UdpSocket::bind(SocketAddr::new(any_address, 0))?;
        socket.connect(target)?;
        let token = self.new_token();
        self.registry.register(&mut socket, token, Interest::READABLE)?;
        Ok((socket, token))
    }
}
