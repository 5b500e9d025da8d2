//! Joins a helper on the real machine to a VM in the emulated host, over one stream.
//!
//! So the network reaches what the real machine reaches, and its policy sees real addresses. Each
//! end gives its side the [`HelperLinks`] that it would have without a tunnel.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use ramet_node::{HelperKind, HelperLinks, packet_pair};
use ramet_protocol::ipc::Fd;
use ramet_protocol::wire;
use serde::{Deserialize, Serialize};

/// More than the longest packet.
const BUFFER: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
enum Message {
    Packet(#[serde(with = "serde_bytes")] Vec<u8>),
    ConsoleLog(#[serde(with = "serde_bytes")] Vec<u8>),
    HelperLog(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// The end on the real machine, which is a process of its own.
#[derive(Debug, Serialize, Deserialize)]
pub struct OuterTunnel {
    stream: Fd,
    /// The other ends of the helper's links.
    ends: HelperLinks,
}

impl OuterTunnel {
    /// Returns the tunnel, and the links to give the helper.
    pub fn new(stream: UnixStream, kind: HelperKind) -> io::Result<(Self, HelperLinks)> {
        let pipe = || io::pipe().map(|(reader, writer)| (Fd::new(reader), Fd::new(writer)));
        let packets = (kind == HelperKind::Network).then(packet_pair).transpose()?;
        let (our_packets, packets) = packets.map(|(a, b)| (Fd::new(a), Fd::new(b))).unzip();
        let (our_console_log, console_log) = pipe()?;
        let (our_log, log) = pipe()?;
        let (vmm_ended, our_vmm_ended) = pipe()?;
        let (our_lease, lease) = pipe()?;
        let ends = HelperLinks {
            packets: our_packets,
            console_log: our_console_log,
            log: our_log,
            vmm_ended: our_vmm_ended,
            lease: our_lease,
        };
        let links = HelperLinks { packets, console_log, log, vmm_ended, lease };
        Ok((Self { stream: Fd::new(stream), ends }, links))
    }

    /// Returns once the helper has let go of its lease. The caller must then end the process.
    pub fn run(self) -> io::Result<()> {
        let HelperLinks { packets, console_log, log, vmm_ended, lease } = self.ends;
        let stream: UnixStream = self.stream.take();
        let packets = packets.map(|packets| Arc::new(packets.take::<UnixStream>()));
        let sender = Arc::new(Mutex::new(stream.try_clone()?));
        if let Some(packets) = packets.clone() {
            let sender = sender.clone();
            std::thread::spawn(move || forward(&*packets, &sender, Message::Packet));
        }
        let logs: [(_, fn(_) -> _); 2] =
            [(console_log, Message::ConsoleLog), (log, Message::HelperLog)];
        for (log, wrap) in logs {
            let sender = sender.clone();
            std::thread::spawn(move || forward(log.file(), &sender, wrap));
        }
        std::thread::spawn(move || {
            receive(&stream, packets.as_deref(), None);
            drop(vmm_ended);
        });
        io::copy(&mut lease.file(), &mut io::sink()).map(drop)
    }
}

/// The end in the emulated host. It holds the lease until the outer end has gone, and the caller
/// must then end the process.
pub fn run_inner_end(stream: &UnixStream, links: HelperLinks) -> io::Result<()> {
    let HelperLinks { packets, console_log, log, vmm_ended, lease: _lease } = links;
    let packets = packets.map(|packets| Arc::new(packets.take::<UnixStream>()));
    let outgoing = packets.clone();
    let sender = Mutex::new(stream.try_clone()?);
    std::thread::spawn(move || {
        _ = match outgoing {
            Some(packets) => forward(&*packets, &sender, Message::Packet),
            None => io::copy(&mut vmm_ended.file(), &mut io::sink()).map(drop),
        };
        sender.lock().expect("no holder panics").shutdown(Shutdown::Write)
    });
    receive(stream, packets.as_deref(), Some([console_log.file(), log.file()]));
    Ok(())
}

/// Sends each read from `from` as one message, until it ends.
fn forward(
    mut from: impl Read,
    to: &Mutex<UnixStream>,
    wrap: fn(Vec<u8>) -> Message,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    while let length @ 1.. = from.read(&mut buffer)? {
        wire::send(&*to.lock().expect("no holder panics"), &wrap(buffer[..length].to_vec()))?;
    }
    Ok(())
}

/// Delivers messages until the stream ends. `logs` are the console's and the helper's.
fn receive(stream: &UnixStream, packets: Option<&UnixStream>, logs: Option<[&File; 2]>) {
    let has_room =
        |log: &File| log.metadata().is_ok_and(|it| it.len() < ramet_spawn::log::MAX_BYTES);
    let mut stream = BufReader::new(stream);
    while let Ok(message) = wire::receive(&mut stream) {
        match (message, packets, logs) {
            (Message::Packet(packet), Some(mut packets), _) => _ = packets.write(&packet),
            (Message::ConsoleLog(text), _, Some([mut log, _])) => _ = log.write_all(&text),
            (Message::HelperLog(text), _, Some([_, mut log])) if has_room(log) => {
                _ = log.write_all(&text);
            }
            _ => {}
        }
    }
    if let Some(packets) = packets {
        _ = packets.shutdown(Shutdown::Both);
    }
}
