//! A guest made of a second smoltcp, with the stack under test on a thread at the end of its link.

use std::io::Seek;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ramet_net::{Config, Policy};
use ramet_protocol::link::{GATEWAY, GUEST, GUEST_MAC, RewindMarker};
use rustix::net::{self, RecvFlags, SendFlags};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE};
use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities};
use smoltcp::socket::{tcp, udp};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

pub const MTU: usize = ramet_protocol::link::MTU as usize;

pub struct Wire(pub OwnedFd);
pub struct Frame(Vec<u8>);

impl phy::Device for Wire {
    type RxToken<'a> = Frame;
    type TxToken<'a> = &'a Wire;

    fn receive(&mut self, _: Instant) -> Option<(Frame, &Wire)> {
        let mut message = vec![0; MTU + 26];
        let (length, _) = net::recv(&self.0, &mut message, RecvFlags::DONTWAIT).ok()?;
        Some((Frame(message.get(12..length).unwrap_or_default().to_vec()), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&Wire> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = MTU + 14;
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl phy::RxToken for Frame {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut message = vec![0; 12 + length];
        let result = fill(&mut message[12..]);
        net::send(&self.0, &message, SendFlags::empty()).unwrap();
        result
    }
}

pub struct Guest {
    pub wire: Wire,
    interface: Interface,
    pub sockets: SocketSet<'static>,
    pub port: u16,
    stack: JoinHandle<std::io::Result<()>>,
    log: std::fs::File,
}

impl Guest {
    pub fn start(policy: Policy, resolvers: Vec<SocketAddr>) -> Self {
        let (ours, theirs) = net::socketpair(
            net::AddressFamily::UNIX,
            net::SocketType::SEQPACKET,
            net::SocketFlags::CLOEXEC,
            None,
        )
        .unwrap();
        let log = tempfile::tempfile().unwrap();
        let writer = log.try_clone().unwrap();
        let stack =
            thread::spawn(move || ramet_net::run(theirs, Config { policy, resolvers }, writer));
        let mut wire = Wire(ours);
        let mut interface = Interface::new(
            iface::Config::new(EthernetAddress(GUEST_MAC).into()),
            &mut wire,
            Instant::now(),
        );
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(GUEST.into(), 24)]));
        Self { wire, interface, sockets: SocketSet::new(Vec::new()), port: 1024, stack, log }
    }

    pub fn allowing(rules: &[&str], resolvers: Vec<SocketAddr>) -> Self {
        Self::start(
            Policy::Only(rules.iter().map(|rule| rule.parse().unwrap()).collect()),
            resolvers,
        )
    }

    pub fn until<T>(&mut self, mut done: impl FnMut(&mut SocketSet<'static>) -> Option<T>) -> T {
        let deadline = std::time::Instant::now() + Duration::from_secs(60);
        loop {
            self.poll();
            if let Some(result) = done(&mut self.sockets) {
                return result;
            }
            assert!(std::time::Instant::now() < deadline, "the stack is stuck");
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// Connects to a port on the host's loopback, or returns none if that is refused.
    pub fn connect(&mut self, port: u16) -> Option<SocketHandle> {
        self.connect_with_window(port, 1 << 20)
    }

    pub fn connect_with_window(&mut self, port: u16, window: usize) -> Option<SocketHandle> {
        let mut socket = tcp::Socket::new(
            tcp::SocketBuffer::new(vec![0; window]),
            tcp::SocketBuffer::new(vec![0; 1 << 20]),
        );
        self.port += 1;
        socket.connect(self.interface.context(), (GATEWAY, port), self.port).unwrap();
        let handle = self.sockets.add(socket);
        self.until(|sockets| match sockets.get::<tcp::Socket>(handle).state() {
            tcp::State::SynSent => None,
            tcp::State::Closed => Some(None),
            _ => Some(Some(handle)),
        })
    }

    pub fn tcp(&mut self, handle: SocketHandle) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(handle)
    }

    /// Sends and receives what is due, without waiting.
    pub fn poll(&mut self) {
        self.interface.poll(Instant::now(), &mut self.wire, &mut self.sockets);
    }

    pub fn until_state(&mut self, handle: SocketHandle, state: tcp::State) {
        self.until(|sockets| (sockets.get::<tcp::Socket>(handle).state() == state).then_some(()));
    }

    /// Does as the network device does: discards all that arrives until the marker comes back.
    pub fn rewind(&mut self) {
        self.sockets = SocketSet::new(Vec::new());
        let marker = RewindMarker::default().next();
        net::send(&self.wire.0, &marker.to_bytes(), SendFlags::empty()).unwrap();
        let mut message = [0; 64];
        loop {
            let (length, _) = net::recv(&self.wire.0, &mut message, RecvFlags::empty()).unwrap();
            if RewindMarker::parse(&message[..length]) == Some(marker) {
                return;
            }
        }
    }

    pub fn exchange(&mut self, port: u16, payload: &[u8]) -> Vec<u8> {
        let handle = self.send_datagram(port, payload);
        self.receive_datagram(handle)
    }

    /// Sends from a new socket.
    pub fn send_datagram(&mut self, port: u16, payload: &[u8]) -> SocketHandle {
        let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 2], vec![0; MTU]);
        let mut socket = udp::Socket::new(buffer(), buffer());
        self.port += 1;
        socket.bind(self.port).unwrap();
        socket.send_slice(payload, SocketAddrV4::new(GATEWAY, port)).unwrap();
        let handle = self.sockets.add(socket);
        self.until(|sockets| (sockets.get::<udp::Socket>(handle).send_queue() == 0).then_some(()));
        handle
    }

    pub fn receive_datagram(&mut self, handle: SocketHandle) -> Vec<u8> {
        self.until(|sockets| Some(sockets.get_mut::<udp::Socket>(handle).recv().ok()?.0.to_vec()))
    }

    pub fn resolve(&mut self, name: &str, kind: TYPE) -> (RCODE, Vec<Ipv4Addr>) {
        let reply = self.exchange(53, &question(name, kind));
        let reply = Packet::parse(&reply).unwrap();
        assert_eq!(reply.id(), 7);
        let addresses = reply.answers.iter().filter_map(|record| {
            if let RData::A(a) = &record.rdata { Some(a.address.into()) } else { None }
        });
        (reply.rcode(), addresses.collect())
    }

    /// Closes the link, which must end the stack, and returns its log.
    pub fn finish(mut self) -> String {
        drop(self.wire);
        self.stack.join().unwrap().unwrap();
        self.log.rewind().unwrap();
        std::io::read_to_string(self.log).unwrap()
    }
}

pub fn question(name: &str, kind: TYPE) -> Vec<u8> {
    let mut query = Packet::new_query(7);
    let name = Name::new_unchecked(name);
    query.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
    query.build_bytes_vec().unwrap()
}
