//! The user-mode network: it ends a guest's TCP and UDP, and opens ordinary sockets where the policy allows.
//!
//! It runs single-threaded in a process of its own. Its link to the VMM is one `SOCK_SEQPACKET` socket,
//! and each message on it is a `virtio_net_hdr_v1` followed by one Ethernet frame. The only other
//! message is a [`RewindMarker`](ramet_protocol::link::RewindMarker), on which it drops all its state.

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

pub use dns::parse_resolvers;
pub use gate::is_host;
pub use policy::{Denial, Destination, Policy};
pub use ramet_protocol::link::{GATEWAY, GUEST, GUEST_MAC};
pub use rule::{ParseRuleError, Rule};
pub use stack::{Config, run};

pub const MTU: usize = ramet_protocol::link::MTU as usize;
