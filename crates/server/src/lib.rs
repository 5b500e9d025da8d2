//! Ramet's HTTP API. It speaks E2B's protocol, so E2B's SDKs work against it unchanged.
//!
//! One listener carries three things, which `route` tells apart: the `api` that manages sandboxes,
//! the API `inside` each of them, and a `proxy` to their ports. All of it ends on the host.

mod api;
mod channel;
mod error;
mod extract;
mod fleet;
mod inside;
mod listener;
mod log;
mod metrics;
mod network;
mod proxy;
mod route;
mod secret;
mod store;
mod usage;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

pub use error::{Error, Result};
use fleet::Fleet;
pub use fleet::Listed;
#[doc(hidden)] // For the fuzzer.
pub use inside::Incoming;
use ramet_manager::{Grants, HostKind, Ramet};

/// What the operator allows.
#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    /// A sandbox's port is `PORT-ID.domain`. The default is `localhost` and the listener's port.
    pub domain: Option<String>,
    /// What clients may start, besides `builtin` and their own snapshots.
    pub templates: Vec<Listed>,
    /// What each sandbox gets. A client may narrow the network, and never widen it.
    pub grants: Grants,
    /// Paused ones count too.
    pub max_sandboxes: usize,
    pub max_snapshots: usize,
    /// The RAM of all running sandboxes together, in bytes.
    pub max_memory: u64,
    /// The most that one request may write into a sandbox, in bytes.
    pub max_upload: u64,
    pub max_connections: u32,
    /// How long a client may leave a connection idle, a request unfinished or an answer unread.
    pub client_timeout: Duration,
}

/// A server that listens, and has taken charge of the sandboxes that an earlier one left.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    fleet: Arc<Fleet>,
}

impl Server {
    /// Builds the templates that do not exist yet, which may take a while.
    pub fn start(ramet: Ramet, mut settings: Settings) -> Result<Self> {
        let asked = settings.listen;
        if ramet.config().host == HostKind::Emulated && !asked.ip().is_loopback() {
            return Err(Error::invalid(format_args!(
                "the emulated host is no security boundary, and may not be served on {asked}; \
                 listen on loopback"
            )));
        }
        if !settings.grants.ports.is_empty() {
            return Err(Error::invalid(
                "sandboxes' ports go through the server; leave out --publish",
            ));
        }
        if !(1..=24 * 3600).contains(&settings.client_timeout.as_secs()) {
            return Err(Error::invalid("--client-timeout must be from a second to a day"));
        }
        listener::reserve_descriptors(settings.max_connections)?;
        let store = store::Store::open(ramet.config())?;
        let bound = TcpListener::bind(asked).and_then(|socket| Ok((socket.local_addr()?, socket)));
        let (address, listener) = bound.map_err(|why| {
            Error::invalid(format_args!("cannot listen on {asked}: {why}; change --listen"))
        })?;
        settings.domain.get_or_insert_with(|| format!("localhost:{}", address.port()));
        Ok(Self { listener, address, fleet: Arc::new(Fleet::open(ramet, settings, store)?) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What a client must present.
    pub fn api_key(&self) -> &str {
        self.fleet.key.reveal()
    }

    /// Serves until the process ends. Nothing needs tidying then: sandboxes outlive it.
    pub fn run(self) -> Result<()> {
        self.listener.set_nonblocking(true)?;
        // This thread only moves bytes. Whatever waits for the manager gets a thread of its own.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(self.listener)?;
            log::event("listen", serde_json::json!({ "address": self.address }));
            tokio::spawn(self.fleet.clone().supervise());
            tokio::spawn(usage::sample_busy(self.fleet.clone()));
            listener::serve(listener, route::router(self.fleet.clone()), &self.fleet.settings).await
        })
    }
}
