//! A connection to a port on the guest's loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ramet_protocol::event_loop::{Interest, Ready, Source, WatchList};
use ramet_protocol::framing::Framing;
use ramet_protocol::mux::Mux;
use ramet_protocol::service::{Outcome, Service};
use ramet_protocol::splice::Splice;
use ramet_protocol::wire;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::stream::Stream;

/// A listener whose queue is full neither accepts nor refuses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Tcp {
    Connecting {
        address: SocketAddr,
        socket: Option<Source<OwnedFd>>,
        deadline: Instant,
        framing: Framing,
    },
    Joined(Splice),
}

impl Tcp {
    /// `request` is the whole message, in which a framing may follow the service.
    pub fn new(port: u16, request: &[u8]) -> Self {
        let framing = match wire::decode::<(Service, Framing)>(request) {
            Ok(Some(((_, framing), _))) => framing,
            _ => Framing::Raw,
        };
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        Self::Connecting {
            address: (Ipv4Addr::LOCALHOST, port).into(),
            socket: None,
            deadline,
            framing,
        }
    }

    pub fn watch<'a>(&'a self, stream: &Stream, mux: &Mux, list: &mut WatchList<'a>) {
        match self {
            Self::Connecting { socket: Some(socket), deadline, .. } => {
                list.watch(socket, Interest::OUT);
                list.until(*deadline);
            }
            Self::Connecting { .. } => list.until(Instant::now()),
            Self::Joined(splice) if stream.is_flushed() => splice.watch(mux, list),
            Self::Joined(_) => {}
        }
    }

    /// Returns false once the connection is over, or has failed.
    pub fn pump(&mut self, stream: &mut Stream, mux: &mut Mux, ready: &Ready) -> bool {
        let (address, socket, deadline, framing) = match self {
            Self::Joined(splice) => return !stream.is_flushed() || splice.pump(mux, ready),
            Self::Connecting { address, socket, deadline, framing } => {
                (address, socket, *deadline, *framing)
            }
        };
        let join = |socket| Splice::tcp(socket, stream.id, framing);
        match connect(*address, socket).and_then(join) {
            Ok(splice) => {
                stream.send(&(Outcome::Ok(()), framing));
                *self = Self::Joined(splice);
            }
            Err(Errno::INPROGRESS | Errno::ALREADY) if Instant::now() < deadline => {}
            // Servers that bind "localhost" may have taken only its IPv6 address.
            Err(Errno::CONNREFUSED) if address.is_ipv4() => {
                address.set_ip(IpAddr::V6(Ipv6Addr::LOCALHOST));
                *socket = None;
            }
            Err(error) => {
                let is_late = matches!(error, Errno::INPROGRESS | Errno::ALREADY);
                let error = if is_late { Errno::TIMEDOUT } else { error };
                let port = address.port();
                stream.send::<Outcome>(&Err(format!(
                    "cannot reach the guest's port {port}: {error}"
                )));
                return false;
            }
        }
        true
    }
}

/// Starts the attempt in `slot`, or asks how it has gone.
fn connect(address: SocketAddr, slot: &mut Option<Source<OwnedFd>>) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let create = || rustix::net::socket_with(family, SocketType::STREAM, flags, None);
    let socket = match slot.take() {
        Some(socket) => socket,
        None => Source::new(create()?),
    };
    match rustix::net::connect(&socket, &address) {
        Ok(()) => sockopt::set_tcp_nodelay(&socket, true).map(|()| socket.into_inner()),
        Err(error) => {
            *slot = Some(socket);
            Err(error)
        }
    }
}
