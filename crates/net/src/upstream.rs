//! One question to one of the host's name servers, and its response.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;

use mio::net::{TcpStream, UdpSocket};
use mio::{Interest, Token};

use crate::dialogue::{framed, unframed};
use crate::stack::Context;

pub(crate) enum Upstream {
    Datagram(UdpSocket),
    Stream { socket: TcpStream, unsent: Vec<u8>, received: Vec<u8> },
}

impl Upstream {
    pub fn by_udp(
        server: SocketAddr,
        question: &[u8],
        context: &mut Context,
    ) -> io::Result<(Self, Token)> {
        let (socket, token) = crate::udp::connect(server, context)?;
        socket.send(question).map(|_| (Self::Datagram(socket), token))
    }

    pub fn by_tcp(
        server: SocketAddr,
        question: &[u8],
        context: &mut Context,
    ) -> io::Result<(Self, Token)> {
        let mut socket = TcpStream::connect(server)?;
        let token = context.watch(&mut socket, Interest::READABLE | Interest::WRITABLE)?;
        Ok((Self::Stream { socket, unsent: framed(question), received: Vec::new() }, token))
    }

    /// Would block until all of it has come.
    pub fn response<'a>(&'a mut self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        match self {
            Self::Datagram(socket) => socket.recv(buffer).map(|length| &buffer[..length]),
            Self::Stream { socket, unsent, received } => {
                while !unsent.is_empty() {
                    unsent.drain(..socket.write(unsent)?);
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
