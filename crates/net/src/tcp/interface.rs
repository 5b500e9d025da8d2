//! The smoltcp interface that every connection's guest end uses, on a monotonic clock.
//!
//! Each connection has a socket set of its own, so no packet costs a search.

use ramet_protocol::link::GATEWAY;
use smoltcp::iface::{self, SocketSet};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use crate::link::{IpDevice, Link};

pub struct Interface {
    inner: iface::Interface,
    started: std::time::Instant,
}

impl Interface {
    pub fn new(link: &mut Link) -> Self {
        let mut config = iface::Config::new(HardwareAddress::Ip);
        config.random_seed = fastrand::u64(..);
        let mut device = IpDevice { link, incoming: None };
        let mut inner = iface::Interface::new(config, &mut device, Instant::ZERO);
        inner.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(GATEWAY.into(), 24)]));
        inner.set_any_ip(true);
        Self { inner, started: std::time::Instant::now() }
    }

    pub fn now(&self) -> Instant {
        Instant::ZERO + self.started.elapsed().into()
    }

    pub fn deliver(&mut self, packet: &[u8], sockets: &mut SocketSet, link: &mut Link) {
        let mut device = IpDevice { link, incoming: Some(packet) };
        self.inner.poll_ingress_single(self.now(), &mut device, sockets);
    }

    /// Answers a segment with a reset, as smoltcp does when it finds no socket.
    pub fn refuse(&mut self, packet: &[u8], link: &mut Link) {
        self.deliver(packet, &mut SocketSet::new(Vec::new()), link);
    }

    /// Sends what the sockets have to send, and says when they will next have something.
    pub fn transmit(&mut self, sockets: &mut SocketSet, link: &mut Link) -> Option<Instant> {
        let now = self.now();
        self.inner.poll(now, &mut IpDevice { link, incoming: None }, sockets);
        self.inner.poll_at(now, sockets)
    }
}
