//! The wire to the VMM: virtio and Ethernet framing, ARP, and the few packets that are built outside smoltcp.
//!
//! No transport checksum is computed or checked: the wire is memory, and both ends are told so.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use ramet_protocol::link::{GATEWAY, GUEST, GUEST_MAC, RewindMarker};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use smoltcp::phy::{self, Checksum, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr, UdpPacket,
};

const MTU: usize = ramet_protocol::link::MTU as usize;
const GATEWAY_MAC: EthernetAddress = EthernetAddress([0x02, 0x52, 0x41, 0x4d, 0x00, 0x02]);
const VIRTIO_HEADER: usize = 12;
const HEADERS: usize = VIRTIO_HEADER + 14;
const IP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
pub(crate) const MAX_MESSAGE: usize = HEADERS + MTU;
pub(crate) const MAX_DATAGRAM: usize = MTU - IP_HEADER - UDP_HEADER;
/// Flags that say the checksum is good, no segmentation, and one buffer.
const TO_GUEST: [u8; VIRTIO_HEADER] = [2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
const MAX_BACKLOG_BYTES: usize = 1 << 20;

pub(crate) struct Link {
    socket: OwnedFd,
    message: Vec<u8>,
    /// What the socket had no room for. While it holds anything, TCP sends only replies.
    backlog: VecDeque<Vec<u8>>,
    backlog_bytes: usize,
}

pub(crate) enum Received<'a> {
    Packet(Ipv4Packet<&'a [u8]>),
    /// A frame that needs nothing more.
    Handled,
    Nothing,
    Rewound(RewindMarker),
    Closed,
}

impl Link {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        sockopt::set_socket_send_buffer_size(&socket, MAX_BACKLOG_BYTES)?;
        Ok(Self {
            socket,
            message: vec![0; MAX_MESSAGE],
            backlog: VecDeque::new(),
            backlog_bytes: 0,
        })
    }

    pub fn is_blocked(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn receive<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<Received<'a>> {
        let length = match recv(&self.socket, &mut *buffer, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Ok(Received::Closed),
            // The VMM has left packets unread. Its own last ones are still to come.
            Err(Errno::CONNRESET) => return Ok(Received::Handled),
            Err(Errno::AGAIN) => return Ok(Received::Nothing),
            result => result?.0,
        };
        if let Some(marker) = RewindMarker::parse(&buffer[..length]) {
            return Ok(Received::Rewound(marker));
        }
        let frame = buffer[..length].get(VIRTIO_HEADER..).unwrap_or_default();
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return Ok(Received::Handled) };
        match frame.ethertype() {
            EthernetProtocol::Arp => self.answer_arp(frame.payload()),
            // With an MTU this large, nothing needs fragments.
            EthernetProtocol::Ipv4 => {
                if let Ok(packet) = Ipv4Packet::new_checked(frame.payload())
                    && packet.version() == 4
                    && packet.src_addr() == GUEST
                    && !packet.more_frags()
                    && packet.frag_offset() == 0
                {
                    return Ok(Received::Packet(packet));
                }
            }
            _ => {}
        }
        Ok(Received::Handled)
    }

    /// Claims every address but the guest's own, so that the rest of its subnet is refused at once too.
    fn answer_arp(&mut self, payload: &[u8]) {
        if let Ok(ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr,
            ..
        }) = ArpPacket::new_checked(payload).and_then(|packet| ArpRepr::parse(&packet))
            && target_protocol_addr != GUEST
        {
            let reply = ArpRepr::EthernetIpv4 {
                operation: ArpOperation::Reply,
                source_hardware_addr: GATEWAY_MAC,
                source_protocol_addr: target_protocol_addr,
                target_hardware_addr: source_hardware_addr,
                target_protocol_addr: source_protocol_addr,
            };
            self.send(EthernetProtocol::Arp, reply.buffer_len(), |buffer| {
                reply.emit(&mut ArpPacket::new_unchecked(buffer))
            });
        }
    }

    /// Drops the packets that have not left yet, and tells the device that no older one follows.
    pub fn acknowledge_rewind(&mut self, marker: RewindMarker) {
        let message = marker.to_bytes().to_vec();
        self.backlog_bytes = message.len();
        self.backlog = VecDeque::from([message]);
        self.flush();
    }

    /// Sends as much of the backlog as the socket takes.
    pub fn flush(&mut self) {
        while let Some(sent) = self.backlog.pop_front_if(|message| try_send(&self.socket, message))
        {
            self.backlog_bytes -= sent.len();
        }
    }

    fn send<R>(
        &mut self,
        protocol: EthernetProtocol,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        let message = &mut self.message[..HEADERS + length];
        message[..VIRTIO_HEADER].copy_from_slice(&TO_GUEST);
        let mut frame = EthernetFrame::new_unchecked(&mut message[VIRTIO_HEADER..]);
        frame.set_dst_addr(EthernetAddress(GUEST_MAC));
        frame.set_src_addr(GATEWAY_MAC);
        frame.set_ethertype(protocol);
        let result = fill(frame.payload_mut());
        let is_sent = self.backlog.is_empty() && try_send(&self.socket, message);
        if !is_sent && self.backlog_bytes < MAX_BACKLOG_BYTES {
            self.backlog_bytes += message.len();
            self.backlog.push_back(message.to_vec());
        }
        result
    }

    fn send_ip(
        &mut self,
        src_addr: Ipv4Addr,
        next_header: IpProtocol,
        payload_len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.send(EthernetProtocol::Ipv4, IP_HEADER + payload_len, |buffer| {
            let header =
                Ipv4Repr { src_addr, dst_addr: GUEST, next_header, payload_len, hop_limit: 64 };
            header.emit(
                &mut Ipv4Packet::new_unchecked(&mut *buffer),
                &ChecksumCapabilities::default(),
            );
            fill(&mut buffer[IP_HEADER..]);
        });
    }

    /// `payload` is at most [`MAX_DATAGRAM`] bytes.
    pub fn send_udp(&mut self, from: SocketAddrV4, guest_port: u16, payload: &[u8]) {
        self.send_ip(*from.ip(), IpProtocol::Udp, UDP_HEADER + payload.len(), |buffer| {
            let length = u16::try_from(buffer.len()).unwrap_or(u16::MAX);
            buffer[UDP_HEADER..].copy_from_slice(payload);
            let mut packet = UdpPacket::new_unchecked(buffer);
            packet.set_src_port(from.port());
            packet.set_dst_port(guest_port);
            packet.set_len(length);
            packet.set_checksum(0);
        });
    }

    /// Tells the guest that the packet which began with `quote` went nowhere.
    pub fn send_unreachable(&mut self, reason: Icmpv4DstUnreachable, quote: &[u8]) {
        self.send_ip(GATEWAY, IpProtocol::Icmp, 8 + quote.len(), |buffer| {
            buffer[..8].fill(0);
            buffer[8..].copy_from_slice(quote);
            let mut packet = Icmpv4Packet::new_unchecked(buffer);
            packet.set_msg_type(Icmpv4Message::DstUnreachable);
            packet.set_msg_code(reason.into());
            packet.fill_checksum();
        });
    }
}

/// The start of a packet, by which its sender recognizes an ICMP error.
pub(crate) fn quote<'a>(packet: &Ipv4Packet<&'a [u8]>) -> &'a [u8] {
    let bytes = packet.clone().into_inner();
    &bytes[..bytes.len().min(usize::from(packet.header_len()) + 8)]
}

/// False if there is no room for now. A closed link shows when it is next read.
fn try_send(socket: &OwnedFd, message: &[u8]) -> bool {
    send(socket, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) != Err(Errno::AGAIN)
}

/// The link as smoltcp sees it for one poll: an IP device with at most one packet waiting.
pub(crate) struct IpDevice<'a> {
    pub link: &'a mut Link,
    pub incoming: Option<&'a [u8]>,
}

pub(crate) struct Incoming<'a>(&'a [u8]);

impl phy::Device for IpDevice<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Link
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, &mut Link)> {
        Some((Incoming(self.incoming.take()?), self.link))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Link> {
        (!self.link.is_blocked()).then_some(self.link)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Link {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        self.send(EthernetProtocol::Ipv4, length, fill)
    }
}
