//! Published ports: listeners on the host, whose connections become streams to a guest's loopback.
//!
//! Reaching a VM takes paths and Unix sockets, so the process that accepts connections cannot be
//! confined. It reads no byte from a client or a guest: it hands both ends to the relay, which is.

mod acceptor;
mod port;
mod relay;

pub use acceptor::{Listener, accept, bind};
pub use port::Port;
pub use relay::relay;
