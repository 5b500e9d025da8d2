//! Binds published ports, and accepts their connections.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ramet_protocol::event_loop::{EventLoop, Interest, Source, WatchList};
use ramet_protocol::ipc::{self, Fd};
use serde::{Deserialize, Serialize};

use super::port::Port;
use super::relay::Handover;

/// Well short of the agent's limit on streams, so that commands still run.
const MAX_CONNECTIONS: usize = 256;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How long a guest's last answers have to reach their clients, once its VM has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listener {
    socket: Fd,
    /// As it is bound.
    pub port: Port,
}

/// Listens on `requested`, and waits up to `timeout` if it is in use. Where any port will do, it is
/// `previous` again if that is free.
pub fn bind(requested: Port, previous: Option<Port>, timeout: Duration) -> io::Result<Listener> {
    let same_again = previous.filter(|_| requested.host.port() == 0);
    let socket = match same_again.map(|port| TcpListener::bind(port.host)) {
        Some(Ok(socket)) => socket,
        Some(Err(_)) | None => bind_when_free(requested.host, timeout)?,
    };
    socket.set_nonblocking(true)?;
    let port = Port { host: socket.local_addr()?, guest: requested.guest };
    Ok(Listener { socket: Fd::new(socket), port })
}

fn bind_when_free(address: SocketAddr, timeout: Duration) -> io::Result<TcpListener> {
    let deadline = Instant::now() + timeout;
    loop {
        match TcpListener::bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(RETRY_INTERVAL);
            }
            other => return other,
        }
    }
}

/// Accepts connections until `vmm_ended` is readable or the relay has gone. `dial` opens a stream to
/// a port in the guest. `lease` is dropped as soon as the ports are free again.
///
/// Threads may still be running when this returns, so the caller must then end the process.
pub fn accept(
    listeners: Vec<Listener>,
    relay: UnixStream,
    vmm_ended: BorrowedFd,
    lease: impl Sized,
    dial: impl Fn(u16) -> io::Result<UnixStream> + Send + Sync + 'static,
) -> io::Result<()> {
    let listeners: Vec<(Source<TcpListener>, u16)> = listeners
        .into_iter()
        .map(|listener| (Source::new(listener.socket.take()), listener.port.guest))
        .collect();
    let shared = Arc::new(Shared {
        dial,
        relay: Mutex::new(relay.try_clone()?),
        connections: AtomicUsize::new(0),
    });
    let relay = Source::new(relay);
    let vmm_ended = Source::new(vmm_ended);
    let mut event_loop = EventLoop::new()?;
    loop {
        let mut list = WatchList::default();
        list.watch(&vmm_ended, Interest::IN);
        list.watch(&relay, Interest::empty());
        if shared.connections.load(Ordering::Relaxed) < MAX_CONNECTIONS {
            for (listener, _) in &listeners {
                list.watch(listener, Interest::IN);
            }
        } else {
            list.until(Instant::now() + RETRY_INTERVAL);
        }
        let ready = event_loop.wait(list)?;
        if ready.hung_up(&relay) || ready.readable(&vmm_ended) {
            break;
        }
        for (listener, port) in listeners.iter().filter(|(listener, _)| ready.readable(listener)) {
            if let Ok((client, _)) = listener.accept() {
                serve_in_a_thread(shared.clone(), client, *port);
            }
        }
    }
    drop(listeners);
    drop(lease);
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    while shared.connections.load(Ordering::Relaxed) > 0 && Instant::now() < deadline {
        std::thread::sleep(RETRY_INTERVAL);
    }
    Ok(())
}

struct Shared<D> {
    dial: D,
    relay: Mutex<UnixStream>,
    connections: AtomicUsize,
}

fn serve_in_a_thread<D>(shared: Arc<Shared<D>>, client: TcpStream, port: u16)
where
    D: Fn(u16) -> io::Result<UnixStream> + Send + Sync + 'static,
{
    shared.connections.fetch_add(1, Ordering::Relaxed);
    let in_thread = shared.clone();
    let serve = move || {
        // Whatever fails, the client sees its connection close.
        if let Err(error) = in_thread.serve(client, port) {
            tracing::debug!(port, "cannot reach the guest: {error}");
        }
        in_thread.connections.fetch_sub(1, Ordering::Relaxed);
    };
    if std::thread::Builder::new().spawn(serve).is_err() {
        shared.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<D: Fn(u16) -> io::Result<UnixStream>> Shared<D> {
    /// Returns once the connection is over.
    fn serve(&self, client: TcpStream, port: u16) -> io::Result<()> {
        client.set_nodelay(true)?;
        let guest = (self.dial)(port)?;
        let (mut over, ticket) = io::pipe()?;
        let handover =
            Handover { client: Fd::new(client), guest: Fd::new(guest), ticket: Fd::new(ticket) };
        ipc::send(&self.relay.lock().expect("no holder panics"), &handover)?;
        drop(handover);
        over.read(&mut [0]).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_may_be_any_is_the_same_again_if_it_is_free() {
        let any = "0:80".parse().unwrap();
        let first = bind(any, None, Duration::ZERO).unwrap();
        let port = first.port;
        assert_ne!(bind(any, Some(port), Duration::ZERO).unwrap().port, port);
        drop(first);
        assert_eq!(bind(any, Some(port), Duration::ZERO).unwrap().port, port);
    }
}
