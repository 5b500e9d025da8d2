//! The NIC. It copies packets, virtio header and all, to and from a packet socket.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;

use ramet_memory::DeviceAccess;
use ramet_protocol::link::{GUEST_MAC, MTU};
use ramet_protocol::poll::Interest;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use virtio_bindings::virtio_net::*;

use super::{Broken, Device, Queue};
use crate::Bell;

const MAX_PACKET: usize = size_of::<virtio_net_hdr_v1>() + 14 + MTU as usize;
const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const QUEUE_SIZE: u16 = 256;

/// Holds at most one packet each way, while the other side has no room for it. A snapshot drops
/// them, as a wire may.
pub struct Net {
    inbound: Vec<u8>,
    outbound: Vec<u8>,
    bell: Bell,
}

impl Net {
    pub fn new(bell: Bell) -> Self {
        Self { inbound: Vec::new(), outbound: Vec::new(), bell }
    }

    /// Moves packets both ways, and returns what to wait for on `link`. With no link, all are lost.
    pub fn pump(
        &mut self,
        queues: &mut [Queue],
        link: Option<BorrowedFd>,
    ) -> Result<Interest, Broken> {
        self.transmit(&mut queues[FROM_GUEST], link)?;
        if let Some(link) = link {
            self.receive(&mut queues[TO_GUEST], link)?;
        }
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.inbound.is_empty());
        interest.set(Interest::OUT, !self.outbound.is_empty());
        Ok(interest)
    }

    fn transmit(&mut self, queue: &mut Queue, link: Option<BorrowedFd>) -> Result<(), Broken> {
        for _ in 0..=QUEUE_SIZE {
            if let Some(link) = link.filter(|_| !self.outbound.is_empty()) {
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                if rustix::net::send(link, &self.outbound, flags) == Err(Errno::AGAIN) {
                    break;
                }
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
            if !queue.serve_one(|request| Ok(request.writer()?.write(&self.inbound)?))? {
                break;
            }
            self.inbound.clear();
        }
        Ok(())
    }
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
        (self.bell)();
        Ok(())
    }

    fn save(&self) {}

    fn load(&mut self, (): ()) {
        self.inbound.clear();
        self.outbound.clear();
    }
}
