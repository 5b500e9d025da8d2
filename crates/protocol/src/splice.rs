//! Joins a socket to a stream, so that each behaves as the other's far end.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};

use crate::event_loop::{Interest, Ready, Source, WatchList};
use crate::framing::{Decoder, Framing};
use crate::mux::{Mux, Peer, StreamId};

#[derive(Debug)]
pub struct Splice {
    socket: Source<OwnedFd>,
    stream: StreamId,
    framing: Framing,
    decoder: Decoder,
    /// Closing the socket resets its connection, until the stream's end has been passed on.
    resets_on_close: bool,
    reading: bool,
    writing: bool,
    hung_up: bool,
}

impl Splice {
    pub fn new(socket: impl Into<OwnedFd>, stream: StreamId) -> Self {
        Self {
            socket: Source::new(socket.into()),
            stream,
            framing: Framing::Raw,
            decoder: Decoder::Raw,
            resets_on_close: false,
            reading: true,
            writing: true,
            hung_up: false,
        }
    }

    /// For a TCP socket, whose far end sees a reset if the stream is cut or the splice is dropped.
    pub fn tcp(socket: OwnedFd, stream: StreamId, framing: Framing) -> Result<Self, Errno> {
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        let decoder = Decoder::new(framing);
        Ok(Self { framing, decoder, resets_on_close: true, ..Self::new(socket, stream) })
    }

    pub fn watch<'a>(&'a self, mux: &Mux, list: &mut WatchList<'a>) {
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.reading && self.room(mux) > 0);
        interest.set(Interest::OUT, !mux.inbox(self.stream).is_empty());
        if !self.hung_up {
            list.watch(&self.socket, interest);
        } else if !interest.is_empty() {
            list.until(Instant::now());
        }
    }

    /// Moves what can move without waiting. Returns false once the stream is closed.
    pub fn pump(&mut self, mux: &mut Mux, ready: &Ready) -> bool {
        self.hung_up |= ready.hung_up(&self.socket);
        // A socket that left before the peer had finished wants nothing more done.
        let abandoned = self.hung_up && self.writing;
        let failed = self.deliver(mux).and_then(|()| self.collect(mux, ready)).is_err();
        let over = !self.writing && (!self.reading || mux.peer(self.stream) == Peer::Closed);
        if abandoned || failed || over {
            mux.close(self.stream);
            return false;
        }
        true
    }

    /// How many of the socket's bytes the stream takes now.
    fn room(&self, mux: &Mux) -> usize {
        mux.room(self.stream).saturating_sub(self.framing.overhead())
    }

    /// From the stream to the socket.
    fn deliver(&mut self, mux: &mut Mux) -> Result<(), Errno> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        while !mux.inbox(self.stream).is_empty() {
            let send = |bytes: &[u8]| rustix::net::send(&self.socket, bytes, flags);
            match self.decoder.decode(mux.inbox(self.stream), send) {
                Ok(count) => mux.consume(self.stream, count),
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        if self.writing && mux.at_end(self.stream) {
            if !mux.has_finished(self.stream) || self.decoder.expects_more() {
                return Err(Errno::CONNRESET);
            }
            self.writing = false;
            rustix::net::shutdown(&self.socket, Shutdown::Write)?;
            if self.resets_on_close {
                sockopt::set_socket_linger(&self.socket, None)?;
            }
        }
        Ok(())
    }

    /// From the socket to the stream.
    fn collect(&mut self, mux: &mut Mux, ready: &Ready) -> Result<(), Errno> {
        let readable = self.hung_up || ready.readable(&self.socket);
        while readable && self.reading && self.room(mux) > 0 {
            let mut buffer = Vec::with_capacity(self.room(mux));
            let room = rustix::buffer::spare_capacity(&mut buffer);
            match rustix::net::recv(&self.socket, room, RecvFlags::DONTWAIT) {
                Ok((count, _)) => self.reading = count > 0,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error),
            }
            self.framing.encode(&mut buffer);
            mux.send(self.stream, &buffer);
            if !self.reading {
                mux.finish(self.stream);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read};
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::mux::Side;

    /// What a server in the guest reads when the host sends `bytes`, does `end`, and then closes.
    fn server_reads(
        framing: Framing,
        bytes: &[u8],
        end: fn(&mut Mux, StreamId),
    ) -> Result<String, ErrorKind> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        let mut host = Mux::new(Side::Host);
        let stream = host.open().unwrap();
        host.send(stream, bytes);
        end(&mut host, stream);
        host.close(stream);

        let mut guest = Mux::new(Side::Guest);
        guest.feed(host.output());
        while guest.next_notice().unwrap().is_some() {}
        let mut splice = Splice::tcp(socket.into(), stream, framing).unwrap();
        assert!(!splice.pump(&mut guest, &Ready::default()));
        drop(splice);
        let mut text = String::new();
        server.read_to_string(&mut text).map_err(|error| error.kind())?;
        Ok(text)
    }

    #[test]
    fn a_stream_that_is_cut_resets_its_tcp_socket() {
        let whole = Ok("data".to_owned());
        let reset = Err(ErrorKind::ConnectionReset);
        assert_eq!(server_reads(Framing::Raw, b"data", Mux::finish), whole);
        assert_eq!(server_reads(Framing::Raw, b"data", |_, _| {}), reset);
        assert_eq!(server_reads(Framing::Chunked, b"\x04\0\0\0data\0\0\0\0", Mux::finish), whole);
        assert_eq!(server_reads(Framing::Chunked, b"\x04\0\0\0data", Mux::finish), reset);
    }
}
