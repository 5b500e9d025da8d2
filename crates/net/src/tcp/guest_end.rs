//! The end of a connection that faces the guest: one smoltcp socket.

use std::net::SocketAddrV4;

use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{Ipv4Packet, TcpPacket};

use super::interface::Interface;
use crate::link::Link;

/// Each way, for each connection.
const BUFFER: usize = 256 << 10;
/// Probing finds connections that the guest forgot without a word.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

pub struct GuestEnd {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// When the socket next has something to send.
    pub next_timer: Option<Instant>,
}

impl GuestEnd {
    /// Waits for the SYN to `remote`. There is no such socket for port 0.
    pub fn listen(remote: SocketAddrV4) -> Option<Self> {
        let buffer = || SocketBuffer::new(vec![0; BUFFER]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(KEEP_ALIVE));
        socket.listen(remote).ok()?;
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(socket);
        Some(Self { sockets, handle, next_timer: None })
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// smoltcp accepts a FIN even when it cuts the same segment's data off at its window's edge,
    /// which would end the stream short. It does hold back a FIN that comes by itself after a gap.
    pub fn deliver(&mut self, packet: &[u8], interface: &mut Interface, link: &mut Link) {
        match split_off_fin(packet) {
            Some([data, fin]) => {
                interface.deliver(&data, &mut self.sockets, link);
                interface.deliver(&fin, &mut self.sockets, link);
            }
            None => interface.deliver(packet, &mut self.sockets, link),
        }
    }

    pub fn transmit(&mut self, interface: &mut Interface, link: &mut Link) {
        self.next_timer = interface.transmit(&mut self.sockets, link);
    }

    /// Whether the guest's FIN has come. Only true until the socket closes, so ask after each packet.
    pub fn has_received_fin(&mut self) -> bool {
        let state = self.socket().state();
        matches!(state, State::CloseWait | State::LastAck | State::Closing | State::TimeWait)
    }

    /// Whether the connection has ended, in any way, and its last packet has been sent.
    pub fn is_over(&mut self, now: Instant) -> bool {
        let has_unsent_packet = self.next_timer.is_some_and(|timer| timer <= now);
        !self.socket().is_active() && !has_unsent_packet
    }
}

/// Makes two packets of one that has both data and a FIN.
fn split_off_fin(packet: &[u8]) -> Option<[Vec<u8>; 2]> {
    let ip = Ipv4Packet::new_checked(packet).ok()?;
    let segment = TcpPacket::new_checked(ip.payload()).ok()?;
    let data_length = segment.payload().len();
    if !segment.fin() || data_length == 0 {
        return None;
    }
    let mut data = Ipv4Packet::new_unchecked(packet.to_vec());
    TcpPacket::new_unchecked(data.payload_mut()).set_fin(false);

    let headers_length = u16::from(ip.header_len()) + u16::from(segment.header_len());
    let mut fin = Ipv4Packet::new_unchecked(packet[..headers_length.into()].to_vec());
    fin.set_total_len(headers_length);
    fin.fill_checksum();
    TcpPacket::new_unchecked(fin.payload_mut()).set_seq_number(segment.seq_number() + data_length);
    Some([data.into_inner(), fin.into_inner()])
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use ramet_protocol::link::{GATEWAY, GUEST};
    use smoltcp::phy::ChecksumCapabilities;
    use smoltcp::wire::{IpProtocol, Ipv4Repr, TcpSeqNumber};

    use super::*;

    const TCP_HEADER: u8 = 20;

    /// A packet to port 80, with `length` bytes of data.
    fn packet(length: usize, fill: impl FnOnce(&mut TcpPacket<&mut [u8]>)) -> Vec<u8> {
        let header = Ipv4Repr {
            src_addr: GUEST,
            dst_addr: GATEWAY,
            next_header: IpProtocol::Tcp,
            payload_len: usize::from(TCP_HEADER) + length,
            hop_limit: 64,
        };
        let mut ip = Ipv4Packet::new_unchecked(vec![0; header.buffer_len() + header.payload_len]);
        header.emit(&mut ip, &ChecksumCapabilities::default());
        let mut segment = TcpPacket::new_unchecked(ip.payload_mut());
        segment.set_src_port(1024);
        segment.set_dst_port(80);
        segment.set_header_len(TCP_HEADER);
        fill(&mut segment);
        ip.into_inner()
    }

    #[test]
    fn a_fin_counts_only_once_all_the_data_before_it_is_in() {
        const LENGTH: usize = 40_000;
        let (near, far) = UnixDatagram::pair().unwrap();
        let mut link = Link::new(near.into()).unwrap();
        let mut interface = Interface::new(&mut link);
        let mut end = GuestEnd::listen(SocketAddrV4::new(GATEWAY, 80)).unwrap();
        end.deliver(&packet(0, |segment| segment.set_syn(true)), &mut interface, &mut link);
        end.transmit(&mut interface, &mut link);
        let mut message = [0; 128];
        far.recv(&mut message).unwrap();
        let syn_ack = TcpPacket::new_unchecked(&message[12 + 14 + 20..]);
        let [first, last] = [0, LENGTH].map(|offset| {
            packet(LENGTH, |segment| {
                segment.set_seq_number(TcpSeqNumber(1) + offset);
                segment.set_ack(true);
                segment.set_ack_number(syn_ack.seq_number() + 1);
                segment.set_fin(offset > 0);
            })
        });

        // The two do not fit in the window of 64 KiB that the handshake offered.
        end.deliver(&first, &mut interface, &mut link);
        end.deliver(&last, &mut interface, &mut link);
        assert!(end.socket().recv_queue() < 2 * LENGTH);
        assert!(!end.has_received_fin());

        end.transmit(&mut interface, &mut link);
        end.deliver(&last, &mut interface, &mut link);
        assert_eq!(end.socket().recv_queue(), 2 * LENGTH);
        assert!(end.has_received_fin());
    }
}
