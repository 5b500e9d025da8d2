//! The user-mode network: it ends a guest's TCP and UDP, and opens ordinary sockets where the policy allows.
//!
//! It runs single-threaded in a process of its own. Its link to the VMM is one `SOCK_SEQPACKET` socket,
//! and each message on it is a `virtio_net_hdr_v1` followed by one Ethernet frame. A message of
//! one byte says that the guest was rewound, and ends its connections.

mod dialogue;
mod dns;
mod gate;
mod link;
mod names;
mod policy;
mod rule;
mod stack;
mod tcp;
mod udp;
mod upstream;

use std::net::Ipv4Addr;

pub use dns::parse_resolvers;
pub use gate::is_host;
pub use policy::{Denial, Destination, Policy};
pub use rule::{ParseRuleError, Rule};
pub use stack::{Config, run};

pub const GUEST_MAC: [u8; 6] = [0x02, 0x52, 0x41, 0x4d, 0x45, 0x54];
pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// The router and name server. Its other ports stand for the host's 127.0.0.1.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const MTU: usize = 65520;
