//! The network stack's input. Its policy reaches only this target's own sockets, on loopback.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use arbitrary::Arbitrary;
use ramet_net::{Config, Policy};
use ramet_protocol::link::{GATEWAY, GUEST, RewindMarker};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::edit::Edit;

/// The virtio header, and Ethernet's addresses.
const PREAMBLE: [u8; 24] = [0; 24];
const IP: usize = PREAMBLE.len() + 2;
const TCP: u8 = 6;
const UDP: u8 = 17;
const DNS_QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x03own\x04test\0\0\x01\0\x01";

#[derive(Arbitrary)]
enum Step<'a> {
    Raw(&'a [u8]),
    Tcp(Segment<'a>),
    Udp {
        to: Port,
        payload: &'a [u8],
    },
    /// A query for the one allowed name.
    Dns(Vec<Edit<'a>>),
    /// The servers take what has come, and answer with these bytes.
    Serve(&'a [u8]),
    Rewind,
}

/// Its numbers are relative to those that the stack expects.
#[derive(Arbitrary)]
struct Segment<'a> {
    to: Port,
    flags: u8,
    sequence: i16,
    acknowledgement: i16,
    window: u16,
    options: Option<[u8; 12]>,
    payload: &'a [u8],
}

#[derive(Arbitrary, Clone, Copy)]
enum Port {
    Allowed,
    Dns,
    Denied,
}

struct Guest {
    link: OwnedFd,
    /// The sequence and acknowledgement numbers of the stack's last segment.
    last: [u32; 2],
}

pub fn stack(input: &[u8]) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let server = listener.local_addr().unwrap();
    let Ok(datagrams) = UdpSocket::bind(server) else { return };
    listener.set_nonblocking(true).and_then(|()| datagrams.set_nonblocking(true)).unwrap();
    // Connections end with a reset, which leaves no port waiting.
    sockopt::set_socket_linger(&listener, Some(Duration::ZERO)).unwrap();
    let rules = [server.to_string(), "own.test:1".into()].map(|rule| rule.parse().unwrap());
    let config = Config { policy: Policy::Only(rules.into()), resolvers: vec![server] };
    let (link, theirs) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .unwrap();
    let stack = std::thread::spawn(|| ramet_net::run(theirs, config, std::io::sink()));

    let (mut guest, mut accepted) = (Guest { link, last: [0; 2] }, Vec::new());
    let port = |to| match to {
        Port::Allowed => server.port(),
        Port::Dns => 53,
        Port::Denied => 0,
    };
    for step in crate::steps(input) {
        match step {
            Step::Raw(frame) => guest.send(&[&PREAMBLE, frame].concat()),
            Step::Tcp(segment) => guest.send_tcp(port(segment.to), &segment),
            Step::Udp { to, payload } => guest.send_udp(port(to), payload),
            Step::Dns(edits) => {
                let mut query = DNS_QUERY.to_vec();
                edits.iter().for_each(|edit| edit.apply(&mut query));
                guest.send_udp(53, &query);
            }
            Step::Serve(answer) => {
                accepted.extend(listener.accept().map(|(stream, _)| stream));
                accepted.retain_mut(|stream| !answer.is_empty() && stream.write(answer).is_ok());
                let mut id = [0; 2];
                if let Ok((_, from)) = datagrams.recv_from(&mut id) {
                    datagrams.send_to(&[&id, answer].concat(), from).unwrap();
                }
            }
            Step::Rewind => guest.send(&RewindMarker::default().to_bytes()),
        }
        guest.catch_up();
    }
    drop(guest);
    stack.join().unwrap().expect("no packet ends the stack");
}

impl Guest {
    fn send(&self, message: &[u8]) {
        net::send(&self.link, message, SendFlags::NOSIGNAL).expect("the stack is there");
    }

    fn send_ip(&self, protocol: u8, to_port: u16, rest: &[u8]) {
        let length = u16::try_from(24 + rest.len()).unwrap_or(0).to_be_bytes();
        let header = [8, 0, 0x45, 0, length[0], length[1], 0, 0, 0, 0, 64, protocol, 0, 0];
        let ports = [1024, to_port].map(u16::to_be_bytes).concat();
        self.send(
            &[&PREAMBLE[..], &header, &GUEST.octets(), &GATEWAY.octets(), &ports, rest].concat(),
        );
    }

    fn send_udp(&self, port: u16, payload: &[u8]) {
        let length = u16::try_from(8 + payload.len()).unwrap_or(0).to_be_bytes();
        self.send_ip(UDP, port, &[&length[..], &[0; 2], payload].concat());
    }

    fn send_tcp(&self, port: u16, segment: &Segment) {
        let numbers = [
            self.last[1].wrapping_add_signed(segment.sequence.into()),
            self.last[0].wrapping_add_signed(segment.acknowledgement.into()),
        ];
        let (words, options) = segment.options.as_ref().map_or((5, &[][..]), |all| (8, all));
        let [high, low] = segment.window.to_be_bytes();
        let rest = [words << 4, segment.flags, high, low, 0, 0, 0, 0];
        let numbers = numbers.map(u32::to_be_bytes).concat();
        self.send_ip(TCP, port, &[&numbers, &rest[..], options, segment.payload].concat());
    }

    /// Reads up to the answer to an ARP request, by when the stack has seen all before it.
    fn catch_up(&mut self) {
        let request = [&PREAMBLE[..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &[0; 20]].concat();
        self.send(&request);
        let mut message = [0; 64];
        loop {
            let receive = || net::recv(&self.link, &mut message, RecvFlags::empty());
            let (length, _) = rustix::io::retry_on_intr(receive).unwrap();
            assert!(length > 0, "the stack has ended");
            let word = |at: usize| u32::from_be_bytes(*message[at..].first_chunk().unwrap());
            match (message[IP - 1], message[IP + 9]) {
                (6, _) => return,
                (_, TCP) => self.last = [word(IP + 24), word(IP + 28)],
                _ => {}
            }
        }
    }
}
