//! The host's name servers, and the socket that carries one query to one of them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};

use mio::Token;
use mio::net::{TcpStream, UdpSocket};

use super::stream::{framed, unframed};
use crate::context::Context;

/// The name servers in the text of a `resolv.conf`.
pub fn parse_resolvers(text: &str) -> Vec<SocketAddr> {
    let resolver = |line: &str| {
        let address = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        let address: IpAddr = address.parse().ok()?;
        Some(SocketAddr::new(address, 53))
    };
    text.lines().filter_map(resolver).collect()
}

pub(super) enum Upstream {
    Udp(UdpSocket),
    Tcp { socket: TcpStream, unsent: Vec<u8>, received: Vec<u8> },
}

impl Upstream {
    pub fn by_udp(
        server: SocketAddr,
        query: &[u8],
        context: &mut Context,
    ) -> io::Result<(Self, Token)> {
        let (socket, token) = context.connect_udp(server)?;
        socket.send(query)?;
        Ok((Self::Udp(socket), token))
    }

    pub fn by_tcp(
        server: SocketAddr,
        query: &[u8],
        context: &mut Context,
    ) -> io::Result<(Self, Token)> {
        let (socket, token) = context.connect_tcp(server)?;
        Ok((Self::Tcp { socket, unsent: framed(query), received: Vec::new() }, token))
    }

    /// Would block until all of it has come.
    pub fn response<'a>(&'a mut self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        match self {
            Self::Udp(socket) => socket.recv(buffer).map(|length| &buffer[..length]),
            Self::Tcp { socket, unsent, received } => {
                while !unsent.is_empty() {
                    let count = socket.write(unsent)?;
                    unsent.drain(..count);
                }
                while unframed(received).is_none() {
                    match socket.read(buffer)? {
                        0 => break,
                        count => received.extend_from_slice(&buffer[..count]),
                    }
                }
                unframed(received).ok_or(ErrorKind::UnexpectedEof.into())
            }
        }
    }
}
