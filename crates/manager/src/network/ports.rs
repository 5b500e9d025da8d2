//! Published ports: listeners here, whose connections become streams to the guest's loopback.
//!
//! Reaching a VM takes paths and Unix sockets, so the process that does it cannot be confined. It
//! reads no byte from a client or a guest: it hands both ends to the [`relay`](super::relay).

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ramet_protocol::framing::Framing;
use ramet_protocol::poll::{Interest, Poll};
use ramet_protocol::service::Service;
use ramet_protocol::wire;
use ramet_vmm::api::{Fd, link};
use serde::{Deserialize, Serialize};

use super::helper;
use super::relay::Handover;
use crate::error::Context;
use crate::host::Target;
use crate::{Config, Error, HostKind, Name, Ramet, Result};

const MAX_PORTS: usize = 32;
/// Well short of the agent's limit on streams, so that commands still run.
const MAX_CONNECTIONS: usize = 256;
/// The helper of a VM that has just ended lets go of its ports a moment later.
const RELEASE_PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(10);

/// A TCP port of this machine that leads to a port on a guest's loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Where to listen. Port 0 picks a free one.
    pub host: SocketAddr,
    /// Where connections go.
    pub guest: u16,
}

impl FromStr for Port {
    type Err = Error;

    /// `[ADDR:]HOST:GUEST`, where the address is 127.0.0.1 unless it is given.
    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (host, guest) = text.strip_suffix("/tcp").unwrap_or(text).rsplit_once(':')?;
            let on_loopback = |port| SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port);
            let host = host.parse().map(on_loopback).ok().or_else(|| host.parse().ok())?;
            Some(Self { host, guest: guest.parse().ok().filter(|port| *port != 0)? })
        };
        parse().ok_or_else(|| {
            Error::invalid(format_args!(
                "{text:?} is not [ADDR:]HOST:GUEST, like 8080:80; only TCP ports can be published"
            ))
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Orders {
    home: PathBuf,
    cache: PathBuf,
    host: HostKind,
    vm: Name,
    /// Ends when the VMM does.
    lifetime: Fd,
    listeners: Vec<(Fd, u16)>,
}

impl Ramet {
    /// Returns the ports as they were bound.
    pub(super) fn publish(&self, vm: &Name, ports: &[Port]) -> Result<Vec<Port>> {
        if ports.len() > MAX_PORTS {
            return Err(Error::invalid(format_args!("a VM can publish at most {MAX_PORTS} ports")));
        }
        let (mut bound, mut listeners) = (Vec::new(), Vec::new());
        for &Port { host, guest } in ports {
            let listener = listen(host).and_then(|listener| Ok((listener.local_addr()?, listener)));
            let advice = |error| format!("{error}; host port 0 picks a free one");
            let (host, listener) =
                listener.map_err(advice).cannot(format_args!("publish {host}"))?;
            bound.push(Port { host, guest });
            listeners.push((Fd::new(listener), guest));
        }
        let config = self.config();
        let orders = Orders {
            home: config.home.clone(),
            cache: std::path::absolute(config.cache_folder()).cannot("find the cache folder")?,
            host: config.host,
            vm: vm.clone(),
            lifetime: Fd::new(self.host().connect(vm.clone(), Target::Lifetime)?),
            listeners,
        };
        helper::start(config, "__ports", &orders).cannot("publish ports")?;
        self.host().record_ports(vm.clone(), bound.clone()).map(|()| bound)
    }

    /// A connection to a TCP port on a guest's loopback. It needs no network.
    pub fn connect(&self, vm: &Name, port: u16) -> Result<UnixStream> {
        self.ask(vm, &Service::Tcp { port })
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let deadline = Instant::now() + RELEASE_PATIENCE;
    loop {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(RETRY)
            }
            other => return other,
        }
    }
}

/// `ramet __ports`.
pub fn serve_ports() -> io::Result<()> {
    let Orders { home, cache, host, vm, lifetime, listeners } = helper::orders()?;
    let config = Config {
        home,
        host,
        cache: Some(cache),
        binary: std::env::current_exe()?,
        ..Config::default()
    };
    let relay = helper::start(&config, "__relay", &())?;
    let (ramet, to_relay) = (Ramet::open(config).map_err(io::Error::other)?, relay.try_clone()?);
    // Each connection holds a reference, so the references count the connections.
    let shared = Arc::new(Dialer { ramet, vm, relay: Mutex::new(to_relay) });
    let listeners: Vec<(TcpListener, u16)> =
        listeners.into_iter().map(|(listener, port)| (listener.take(), port)).collect();
    listeners.iter().try_for_each(|(listener, _)| listener.set_nonblocking(true))?;
    loop {
        let mut poll = Poll::default();
        poll.watch(lifetime.file(), Interest::IN);
        poll.watch(&relay, Interest::empty());
        if Arc::strong_count(&shared) <= MAX_CONNECTIONS {
            listeners.iter().for_each(|(listener, _)| poll.watch(listener, Interest::IN));
        } else {
            poll.until(Instant::now() + RETRY);
        }
        let ready = poll.wait()?;
        if ready.hung_up(&relay) || ready.readable(lifetime.file()) {
            drop(listeners);
            // The guest's last answers may still be on their way to their clients.
            let deadline = Instant::now() + RELEASE_PATIENCE;
            while Arc::strong_count(&shared) > 1 && Instant::now() < deadline {
                std::thread::sleep(RETRY);
            }
            return Ok(());
        }
        for (listener, port) in listeners.iter().filter(|(listener, _)| ready.readable(listener)) {
            let (Ok((client, _)), shared, port) = (listener.accept(), shared.clone(), *port) else {
                continue;
            };
            // Whatever fails, the client sees its connection close.
            _ = std::thread::Builder::new().spawn(move || shared.serve(client, port));
        }
    }
}

struct Dialer {
    ramet: Ramet,
    vm: Name,
    relay: Mutex<UnixStream>,
}

impl Dialer {
    /// Returns once the connection is over.
    fn serve(&self, client: TcpStream, port: u16) -> io::Result<()> {
        client.set_nodelay(true)?;
        let guest = self.ramet.host().connect(self.vm.clone(), Target::Agent);
        let guest = guest.map_err(io::Error::other)?;
        wire::send(&guest, &(Service::Tcp { port }, Framing::Chunked))?;
        let (mut over, ticket) = io::pipe()?;
        let handover =
            Handover { client: Fd::new(client), guest: Fd::new(guest), ticket: Fd::new(ticket) };
        link::send(&self.relay.lock().expect("no holder panics"), &handover)?;
        drop(handover);
        over.read(&mut [0]).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_loopback_unless_an_address_is_given() {
        for (text, host) in [
            ("0:80", "127.0.0.1:0"),
            ("8080:80/tcp", "127.0.0.1:8080"),
            ("0.0.0.0:1:80", "0.0.0.0:1"),
            ("[::1]:1:80", "[::1]:1"),
        ] {
            assert_eq!(
                text.parse::<Port>().unwrap(),
                Port { host: host.parse().unwrap(), guest: 80 }
            );
        }
        for text in ["80", ":80", "80:0", "1:2/udp", "65536:80", "name:1:2"] {
            assert!(text.parse::<Port>().is_err(), "{text}");
        }
    }
}
