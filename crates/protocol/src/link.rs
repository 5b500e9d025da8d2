//! The link between a VM's network device and its network process.
//!
//! The addresses and the MTU are the same in every VM. A snapshot freezes them, so they may not change.

use std::net::Ipv4Addr;

pub const GUEST_MAC: [u8; 6] = [0x02, 0x52, 0x41, 0x4d, 0x45, 0x54];
pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// The router and name server. Its other ports stand for the host's 127.0.0.1.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const MTU: u16 = 65520;

/// Separates the packets from before a rewind from those after it.
///
/// The device sends a marker when its VM is rewound. The network process drops all its state and
/// sends the same marker back, and the device discards whatever arrives before that. The number
/// tells the answer to the latest rewind from answers to earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RewindMarker(u64);

impl RewindMarker {
    /// A marker is recognized by its length, which is less than any packet's headers.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let number = message.try_into().ok()?;
        Some(Self(u64::from_le_bytes(number)))
    }

    pub fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }

    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}
