//! The network link, which is the same in every VM. A snapshot freezes it, so none of this may change.

use std::net::Ipv4Addr;

pub const GUEST_MAC: [u8; 6] = [0x02, 0x52, 0x41, 0x4d, 0x45, 0x54];
pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// The router and name server. Its other ports stand for the host's 127.0.0.1.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const MTU: u16 = 65520;
