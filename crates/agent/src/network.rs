//! Loopback, and the NIC, which has the same address in every VM and no route unless granted.
//!
//! The NIC is up from boot: bringing it up fills its buffers, which would cost each clone a MiB of page faults.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use ramet_protocol::link::{GATEWAY, GUEST};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::connections::Connections;
use crate::support::{Context, warn};
use crate::sys::Interface;

const SUBNET: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 0);
const MASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);

pub struct Network {
    socket: OwnedFd,
    up: bool,
}

impl Network {
    pub fn start() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
        Interface { socket: &socket, name: "lo" }.set_up(true).cannot("bring loopback up")?;
        // The link carries IPv4 only. A kernel without IPv6, or a machine without a NIC, has no such file.
        _ = std::fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
        // The driver takes the MTU from the device, so it is not set here.
        let nic = Interface { socket: &socket, name: "eth0" };
        let raised = nic.set_address(GUEST, MASK).and_then(|()| nic.set_up(true));
        let mut network = Self { socket, up: raised.is_ok() };
        network.set(false)?;
        Ok(network)
    }

    /// The connections that a restore would leave without their far end.
    pub fn outside_connections(&self) -> Option<Connections> {
        if !self.up {
            return None;
        }
        // If they cannot be listed, the gateway still resets each one when it next sends.
        Connections::list().cannot("list TCP connections").map_err(warn).ok()
    }

    pub fn set(&mut self, up: bool) -> io::Result<()> {
        if self.up == up {
            return Ok(());
        }
        let nic = Interface { socket: &self.socket, name: "eth0" };
        let anywhere = Ipv4Addr::UNSPECIFIED;
        for (to, mask, gateway) in [(SUBNET, MASK, None), (anywhere, anywhere, Some(GATEWAY))] {
            match nic.set_route(up, to, mask, gateway) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EEXIST | libc::ESRCH)) => {}
                other => other.cannot("change the routes of eth0")?,
            }
        }
        self.up = up;
        Ok(())
    }
}
