//! Lists and resets the TCP connections that leave the guest, through `sock_diag`.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink};

const HEADER: usize = 16;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const REQUEST: u16 = 1;
const DUMP: u16 = 0x300;
const INET: u8 = 2;
const INET6: u8 = 10;
const TCP: u8 = 6;
/// Every state but `TIME_WAIT`, `CLOSE` and `LISTEN`.
const CONNECTED: u32 = 0xfff & !(1 << 6 | 1 << 7 | 1 << 10);

/// An `inet_diag_sockid`: two ports, two addresses, an interface and a cookie.
type SocketId = [u8; 48];

pub struct Connections {
    netlink: OwnedFd,
    found: Vec<(u8, SocketId)>,
}

impl Connections {
    pub fn list() -> io::Result<Self> {
        let netlink = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )?;
        let mut connections = Self { netlink, found: Vec::new() };
        for family in [INET, INET6] {
            connections.send_request(SOCK_DIAG_BY_FAMILY, REQUEST | DUMP, family, &[0; _])?;
            while connections.collect(family)? {}
        }
        Ok(connections)
    }

    pub fn reset(self) {
        for (family, id) in &self.found {
            // A connection may have ended by itself since it was listed.
            _ = self.send_request(SOCK_DESTROY, REQUEST, *family, id);
        }
    }

    fn send_request(&self, kind: u16, flags: u16, family: u8, id: &SocketId) -> io::Result<()> {
        const LENGTH: u32 = 72;
        let header =
            [&LENGTH.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
        let body = [&[family, TCP, 0, 0][..], &CONNECTED.to_ne_bytes(), id];
        rustix::io::write(&self.netlink, &[header.concat(), body.concat()].concat())?;
        Ok(())
    }

    /// Takes one batch of answers, and returns whether more follow.
    fn collect(&mut self, family: u8) -> io::Result<bool> {
        let mut batch = vec![0; 32 << 10];
        let length = rustix::io::read(&self.netlink, &mut batch)?;
        let mut rest = &batch[..length];
        while let Some((header, body)) = rest.split_first_chunk::<HEADER>() {
            let length = u32::from_ne_bytes([header[0], header[1], header[2], header[3]]) as usize;
            let kind = u16::from_ne_bytes([header[4], header[5]]);
            if let ERROR | DONE = kind {
                return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                    0 => Ok(false),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            // An `inet_diag_msg` has four single bytes before its socket's id.
            if let Some(id) = body.get(4..).and_then(<[u8]>::first_chunk)
                && leaves_guest(family, id)
            {
                self.found.push((family, *id));
            }
            rest = rest.get(length.max(HEADER).next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(true)
    }
}

fn leaves_guest(family: u8, id: &SocketId) -> bool {
    let source: [u8; 16] = std::array::from_fn(|index| id[4 + index]);
    let destination: [u8; 16] = std::array::from_fn(|index| id[20 + index]);
    let loopback = match family {
        INET => destination[0] == 127,
        _ => Ipv6Addr::from(destination).to_canonical().is_loopback(),
    };
    !loopback && source != destination
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_connections_to_other_machines_leave_the_guest() {
        let leaves = |far: [u8; 4]| {
            let mut id = [0; 48];
            id[4..8].copy_from_slice(&[10, 0, 2, 15]);
            id[20..24].copy_from_slice(&far);
            leaves_guest(INET, &id)
        };
        assert_eq!(
            [[10, 0, 2, 2], [127, 0, 1, 1], [10, 0, 2, 15]].map(leaves),
            [true, false, false]
        );
    }
}
