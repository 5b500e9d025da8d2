//! The NIC. It copies packets, virtio header and all, to and from a packet socket.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;

use ramet_memory::DeviceAccess;
use ramet_protocol::event_loop::Interest;
use ramet_protocol::link::{GUEST_MAC, MTU, RewindMarker};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use virtio_bindings::virtio_net::*;

use super::device::Device;
use super::queue::{Broken, Queue};
use crate::bus::Notifier;

const ETHERNET_HEADER: usize = 14;
const HEADERS: usize = size_of::<virtio_net_hdr_v1>() + ETHERNET_HEADER;
const MAX_PACKET: usize = HEADERS + MTU as usize;
const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const QUEUE_SIZE: u16 = 256;

/// Holds at most one packet each way, while the other side has no room for it. A snapshot drops
/// them, as a wire may.
pub struct Net {
    inbound: Vec<u8>,
    outbound: Vec<u8>,
    /// The marker of the latest rewind. It belongs to the link, so no snapshot or reset touches it.
    marker: RewindMarker,
    marker_state: MarkerState,
    notifier: Notifier,
}

#[derive(Clone, Copy, PartialEq)]
enum MarkerState {
    /// The link has had no room for it. The guest's packets wait behind it.
    Unsent,
    /// Whatever arrives until it comes back was meant for the guest before the rewind.
    Sent,
    Acknowledged,
}

impl Net {
    pub fn new(notifier: Notifier) -> Self {
        Self {
            inbound: Vec::new(),
            outbound: Vec::new(),
            marker: RewindMarker::default(),
            marker_state: MarkerState::Acknowledged,
            notifier,
        }
    }

    /// Has the network process drop its state, and keeps from the guest all that it sent before.
    pub fn rewind(&mut self, link: Option<BorrowedFd>) {
        self.load(());
        self.marker = self.marker.next();
        self.marker_state = MarkerState::Unsent;
        self.send_marker(link);
    }

    /// Moves packets both ways, and returns what to wait for on `link`. With no link, all are lost.
    pub fn pump(
        &mut self,
        queues: &mut [Queue],
        link: Option<BorrowedFd>,
    ) -> Result<Interest, Broken> {
        self.send_marker(link);
        if self.marker_state != MarkerState::Unsent {
            self.transmit(&mut queues[FROM_GUEST], link)?;
        }
        if let Some(link) = link {
            self.receive(&mut queues[TO_GUEST], link)?;
        }
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.inbound.is_empty());
        let has_unsent = !self.outbound.is_empty() || self.marker_state == MarkerState::Unsent;
        interest.set(Interest::OUT, has_unsent);
        Ok(interest)
    }

    fn send_marker(&mut self, link: Option<BorrowedFd>) {
        let Some(link) = link else {
            // No network process is there to remember anything, or to answer.
            self.marker_state = MarkerState::Acknowledged;
            return;
        };
        if self.marker_state == MarkerState::Unsent && try_send(link, &self.marker.to_bytes()) {
            self.marker_state = MarkerState::Sent;
        }
    }

    fn transmit(&mut self, queue: &mut Queue, link: Option<BorrowedFd>) -> Result<(), Broken> {
        for _ in 0..=QUEUE_SIZE {
            // Dropping what is too short for a packet also keeps the guest from forging a marker.
            if let Some(link) = link
                && self.outbound.len() >= HEADERS
                && !try_send(link, &self.outbound)
            {
                break;
            }
            self.outbound.clear();
            let served = queue.serve_one(|request| {
                request.reader()?.take(MAX_PACKET as u64).read_to_end(&mut self.outbound)?;
                Ok(0)
            })?;
            if !served {
                break;
            }
        }
        Ok(())
    }

    fn receive(&mut self, queue: &mut Queue, link: BorrowedFd) -> Result<(), Broken> {
        for _ in 0..QUEUE_SIZE {
            if self.inbound.is_empty() {
                self.inbound.reserve(MAX_PACKET);
                let room = spare_capacity(&mut self.inbound);
                if !matches!(rustix::net::recv(link, room, RecvFlags::DONTWAIT), Ok((1.., _))) {
                    return queue.quiet();
                }
            }
            if self.marker_state != MarkerState::Acknowledged {
                if RewindMarker::parse(&self.inbound) == Some(self.marker) {
                    self.marker_state = MarkerState::Acknowledged;
                }
                self.inbound.clear();
                continue;
            }
            if !queue.serve_one(|request| Ok(request.writer()?.write(&self.inbound)?))? {
                break;
            }
            self.inbound.clear();
        }
        Ok(())
    }
}

/// False if the link has no room for now. A link that is closed loses the message.
fn try_send(link: BorrowedFd, message: &[u8]) -> bool {
    rustix::net::send(link, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) != Err(Errno::AGAIN)
}

impl Device for Net {
    const NAME: &'static str = "virtio-net";
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_NET;
    const FEATURES: u64 = 1 << VIRTIO_NET_F_CSUM
        | 1 << VIRTIO_NET_F_GUEST_CSUM
        | 1 << VIRTIO_NET_F_MTU
        | 1 << VIRTIO_NET_F_MAC;
    const QUEUE_SIZES: &'static [u16] = &[QUEUE_SIZE, QUEUE_SIZE];
    const ACCESS: DeviceAccess = DeviceAccess::ThroughVmm;
    type State = ();

    fn config(&self) -> Vec<u8> {
        let status_and_queue_pairs = [0; 4];
        [&GUEST_MAC[..], &status_and_queue_pairs, &MTU.to_le_bytes()].concat()
    }

    fn notify(&mut self, _: usize, _: &mut [Queue]) -> Result<(), Broken> {
        (self.notifier)();
        Ok(())
    }

    fn save(&self) {}

    fn load(&mut self, (): ()) {
        self.inbound.clear();
        self.outbound.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixDatagram;
    use std::sync::Arc;

    use ramet_memory::{Layout, Ram};
    use virtio_bindings::virtio_mmio::*;
    use virtio_bindings::virtio_ring::VRING_DESC_F_WRITE;
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::Ioapic;
    use crate::virtio::{Slot, Transport};

    /// Offsets from the start of a queue's memory.
    const AVAILABLE: u32 = 0x1000;
    const USED: u32 = 0x2000;
    const BUFFER: u32 = 0x3000;
    const PACKET: usize = 60;

    /// A device whose queues have one descriptor each, and both ends of its link.
    struct Rig {
        ram: Arc<Ram>,
        transport: Transport<Net>,
        near: UnixDatagram,
        far: UnixDatagram,
    }

    fn address(queue: usize, offset: u32) -> u32 {
        0x10_000 * (u32::try_from(queue).unwrap() + 1) + offset
    }

    fn at(queue: usize, offset: u32) -> GuestAddress {
        GuestAddress(address(queue, offset).into())
    }

    impl Rig {
        fn new() -> Self {
            let ram = Arc::new(Ram::blank(Layout::plain(64 << 20)).unwrap());
            let line = Ioapic::new(|_| {}).line(5);
            let transport = Transport::new(Net::new(Arc::new(|| {})), &ram, line);
            let set = |register, value: u32| transport.write(register, &value.to_le_bytes());
            for queue in [TO_GUEST, FROM_GUEST] {
                set(VIRTIO_MMIO_QUEUE_SEL, queue.try_into().unwrap());
                set(VIRTIO_MMIO_QUEUE_NUM, 1);
                set(VIRTIO_MMIO_QUEUE_DESC_LOW, address(queue, 0));
                set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, address(queue, AVAILABLE));
                set(VIRTIO_MMIO_QUEUE_USED_LOW, address(queue, USED));
                set(VIRTIO_MMIO_QUEUE_READY, 1);
            }
            set(VIRTIO_MMIO_STATUS, 0xf);
            let (near, far) = UnixDatagram::pair().unwrap();
            near.set_nonblocking(true).unwrap();
            far.set_nonblocking(true).unwrap();
            Self { ram, transport, near, far }
        }

        fn pump(&self) -> Interest {
            self.transport.drive(|net, queues| net.pump(queues, Some(self.near.as_fd()))).unwrap()
        }

        fn rewind(&self) {
            self.transport.with_device(|net| net.rewind(Some(self.near.as_fd())));
        }

        /// Makes the queue's buffer available, unless it is already. Returns whether it gets used.
        fn offer(&self, queue: usize, length: usize, flags: u32) -> bool {
            let memory = self.ram.guest();
            let descriptor = [address(queue, BUFFER), 0, length.try_into().unwrap(), flags];
            memory.write_obj(descriptor, at(queue, 0)).unwrap();
            let used = || memory.read_obj::<u16>(at(queue, USED + 2)).unwrap();
            let before = used();
            memory.write_obj(before + 1, at(queue, AVAILABLE + 2)).unwrap();
            self.pump();
            used() != before
        }

        fn guest_sends(&self, packet: &[u8]) {
            self.ram.guest().write_slice(packet, at(FROM_GUEST, BUFFER)).unwrap();
            self.offer(FROM_GUEST, packet.len(), 0);
        }

        fn guest_receives(&self) -> Option<[u8; PACKET]> {
            let mut packet = [0; PACKET];
            let is_filled = self.offer(TO_GUEST, PACKET, VRING_DESC_F_WRITE);
            self.ram.guest().read_slice(&mut packet, at(TO_GUEST, BUFFER)).unwrap();
            is_filled.then_some(packet)
        }

        fn network_receives(&self) -> Option<Vec<u8>> {
            let mut message = [0; PACKET];
            let length = self.far.recv(&mut message).ok()?;
            Some(message[..length].to_vec())
        }
    }

    #[test]
    fn no_packet_from_before_the_latest_rewind_reaches_the_guest() {
        let rig = Rig::new();
        rig.far.send(&[1; PACKET]).unwrap();
        rig.far.send(&[2; PACKET]).unwrap();
        rig.pump();
        rig.rewind();
        rig.rewind();
        let first = rig.network_receives().unwrap();
        let second = rig.network_receives().unwrap();

        rig.far.send(&first).unwrap();
        rig.far.send(&[3; PACKET]).unwrap();
        assert_eq!(rig.guest_receives(), None);

        rig.far.send(&second).unwrap();
        rig.far.send(&[4; PACKET]).unwrap();
        assert_eq!(rig.guest_receives(), Some([4; PACKET]));
    }

    #[test]
    fn a_marker_waits_for_room_on_a_full_link_and_no_packet_overtakes_it() {
        let rig = Rig::new();
        while rig.near.send(&[1; PACKET]).is_ok() {}
        rig.rewind();
        rig.guest_sends(&[2; PACKET]);
        assert!(rig.pump().contains(Interest::OUT));

        while rig.network_receives().is_some() {}
        rig.pump();
        assert!(RewindMarker::parse(&rig.network_receives().unwrap()).is_some());
        assert_eq!(rig.network_receives().unwrap(), [2; PACKET]);
    }

    #[test]
    fn a_guest_cannot_forge_a_marker() {
        let rig = Rig::new();
        rig.guest_sends(&RewindMarker::default().next().to_bytes());
        rig.guest_sends(&[1; PACKET]);
        assert_eq!(rig.network_receives().unwrap(), [1; PACKET]);
    }
}
