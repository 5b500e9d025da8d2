//! What a guest's connection leads to: a socket of the host's, or the name server.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use mio::net::TcpStream;
use rustix::net::sockopt;

use crate::dns::DnsStream;

pub enum Peer {
    Host(TcpStream),
    NameServer(DnsStream),
}

impl Peer {
    /// Until [`Self::finish`], closing the socket resets the connection. So however this process
    /// ends, even by `kill -9`, the other end cannot take a cut stream for a whole one.
    pub fn host(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let peer = Self::Host(socket);
        peer.reset_on_close()?;
        Ok(peer)
    }

    pub fn reset_on_close(&self) -> io::Result<()> {
        if let Self::Host(socket) = self {
            sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
        }
        Ok(())
    }

    /// False while the attempt goes on, and an error if it has failed.
    pub fn is_connected(&self) -> io::Result<bool> {
        let Self::Host(socket) = self else { return Ok(true) };
        match socket.take_error()? {
            Some(error) => Err(error),
            None => Ok(socket.peer_addr().is_ok()),
        }
    }

    /// Says that all the guest's bytes have been written. The host's kernel then sends the rest of
    /// them even after the socket is closed.
    pub fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Host(socket) => {
                socket.shutdown(Shutdown::Write)?;
                sockopt::set_socket_linger(socket, None)?;
            }
            Self::NameServer(stream) => stream.finish(),
        }
        Ok(())
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Host(socket) => socket.read(buffer),
            Self::NameServer(stream) => stream.read(buffer),
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Host(socket) => socket.write(bytes),
            Self::NameServer(stream) => stream.write(bytes),
        }
    }
}
