//! Joins a socket to a stream, so that each behaves as the other's far end.

use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use crate::mux::{Mux, Peer, StreamId};
use crate::poll::{Interest, Poll, Ready};

#[derive(Debug)]
pub struct Splice {
    socket: OwnedFd,
    stream: StreamId,
    reading: bool,
    writing: bool,
    hung_up: bool,
}

impl Splice {
    pub fn new(socket: impl Into<OwnedFd>, stream: StreamId) -> Self {
        Self { socket: socket.into(), stream, reading: true, writing: true, hung_up: false }
    }

    pub fn watch<'a>(&'a self, mux: &Mux, poll: &mut Poll<'a>) {
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.reading && mux.room(self.stream) > 0);
        interest.set(Interest::OUT, !mux.inbox(self.stream).is_empty());
        if !self.hung_up {
            poll.watch(&self.socket, interest);
        } else if !interest.is_empty() {
            poll.until(Instant::now());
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

    fn deliver(&mut self, mux: &mut Mux) -> Result<(), Errno> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        while !mux.inbox(self.stream).is_empty() {
            match rustix::net::send(&self.socket, mux.inbox(self.stream), flags) {
                Ok(count) => mux.consume(self.stream, count),
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        if self.writing && mux.at_end(self.stream) {
            self.writing = false;
            rustix::net::shutdown(&self.socket, Shutdown::Write)?;
        }
        Ok(())
    }

    fn collect(&mut self, mux: &mut Mux, ready: &Ready) -> Result<(), Errno> {
        let readable = self.hung_up || ready.readable(&self.socket);
        while readable && self.reading && mux.room(self.stream) > 0 {
            let mut buffer = Vec::with_capacity(mux.room(self.stream));
            let room = spare_capacity(&mut buffer);
            match rustix::net::recv(&self.socket, room, RecvFlags::DONTWAIT) {
                Ok((0, _)) => {
                    self.reading = false;
                    mux.finish(self.stream);
                }
                Ok(_) => _ = mux.send(self.stream, &buffer),
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
