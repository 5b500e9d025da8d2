//! Carries a VM's packets, and the lines for its log, over one stream out of the emulated host.
//!
//! So the network runs on the real machine: it reaches what that reaches, and its policy sees real addresses.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use ramet_protocol::wire;
use serde::{Deserialize, Serialize};

use super::{Remote, Request};
use crate::local::{Local, packet_pair};
use crate::{Name, Result};

/// More than the longest packet.
const BUFFER: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
enum Message {
    Packet(#[serde(with = "serde_bytes")] Vec<u8>),
    Log(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// The sending half of the stream. What is written to it goes to the log.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<UnixStream>>);

impl Remote {
    /// None if the VM's link has been taken already.
    pub fn tunnel(&self, vm: &Name) -> Result<Option<UnixStream>> {
        let (taken, stream): (bool, _) = self.dial(Request::Tunnel(vm.clone()))?;
        Ok(taken.then_some(stream))
    }
}

/// Serves [`Remote::tunnel`].
pub(super) fn inner_end(local: &Local, vm: &Name, caller: UnixStream) -> io::Result<()> {
    let taken = local.take_link(vm);
    wire::send(&caller, &taken.as_ref().map(Option::is_some))?;
    let Ok(Some((link, log))) = taken else { return Ok(()) };
    let (link, sender) = (Arc::new(UnixStream::from(link)), Sender::new(&caller)?);
    let incoming = link.clone();
    std::thread::spawn(move || receive(&caller, &incoming, Some(log)));
    sender.send_packets(&link)
}

/// A link and a log that behave like the VM's own.
pub fn outer_end(stream: UnixStream) -> io::Result<(OwnedFd, Sender)> {
    let (near, far) = packet_pair()?;
    let (link, sender) = (Arc::new(UnixStream::from(near)), Sender::new(&stream)?);
    let (incoming, outgoing) = (link.clone(), sender.clone());
    std::thread::spawn(move || receive(&stream, &incoming, None));
    std::thread::spawn(move || outgoing.send_packets(&link));
    Ok((far, sender))
}

fn receive(stream: &UnixStream, mut link: &UnixStream, mut log: Option<File>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    while let Ok(message) = wire::receive(&mut stream) {
        match message {
            Message::Packet(packet) => _ = link.write(&packet),
            Message::Log(line) => log.iter_mut().for_each(|log| _ = log.write_all(&line)),
        }
    }
    link.shutdown(Shutdown::Both)
}

impl Sender {
    fn new(stream: &UnixStream) -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(stream.try_clone()?))))
    }

    fn send(&self, message: &Message) -> io::Result<()> {
        wire::send(&*self.0.lock().expect("no holder panics"), message)
    }

    fn send_packets(&self, mut link: &UnixStream) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER];
        while let length @ 1.. = link.read(&mut buffer)? {
            self.send(&Message::Packet(buffer[..length].to_vec()))?;
        }
        Ok(())
    }
}

impl Write for Sender {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.send(&Message::Log(line.to_vec())).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
