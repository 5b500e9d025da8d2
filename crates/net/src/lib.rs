//! The user-mode network: it ends a guest's TCP and UDP, and opens ordinary sockets where the policy allows.
//!
//! It runs single-threaded in a process of its own. Its link to the VMM is one `SOCK_SEQPACKET` socket,
//! and each message on it is a `virtio_net_hdr_v1` followed by one Ethernet frame. The only other
//! message is a [`RewindMarker`](ramet_protocol::link::RewindMarker), on which it drops all its state.

mod context;
mod denial_log;
mod dns;
mod firewall;
mod link;
mod policy;
pub mod ports;
mod rule;
mod stack;
mod tcp;
mod udp;

pub use dns::parse_resolvers;
pub use firewall::is_host;
pub use policy::{Denial, Destination, Policy};
pub use ports::Port;
pub use rule::{ParseRuleError, Rule};
pub use stack::{Config, run};
