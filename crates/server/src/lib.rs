//! Ramet's HTTP API. It speaks E2B's protocol, so E2B's SDKs work against it unchanged.
//!
//! One listener carries three things, which `router` tells apart: the `api` that manages sandboxes,
//! the `envd` API for the commands and files of each, and a `proxy` to their ports. All of it ends
//! on the host.
//!
//! The server logs through `tracing`. [`JsonLines`] gives its events their documented form.

mod api;
mod channel;
mod credentials;
mod disk;
mod envd;
mod error;
mod extract;
mod guest;
mod listener;
mod log;
mod metrics;
mod network;
mod pins;
mod proxy;
mod record;
mod router;
mod sampling;
mod sandbox;
mod sandboxes;
mod secret;
mod settings;
mod store;
mod sync;
mod templates;
mod usage;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

#[cfg(feature = "fuzzing")]
pub use envd::Incoming;
pub use error::{Error, Result};
pub use log::JsonLines;
use ramet_manager::{HostKind, Ramet};
use sandboxes::Sandboxes;
pub use settings::{ListedTemplate, SettingNames, Settings};

/// A server that listens, and has taken charge of the sandboxes that an earlier one left.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    sandboxes: Arc<Sandboxes>,
}

impl Server {
    /// Builds the templates that do not exist yet, which may take a while.
    pub fn start(ramet: Ramet, mut settings: Settings) -> Result<Self> {
        let asked = settings.listen;
        let names = settings.names;
        if ramet.config().host == HostKind::Emulated && !asked.ip().is_loopback() {
            return Err(Error::invalid(format_args!(
                "the emulated host is no security boundary, and may not be served on {asked}; \
                 listen on loopback"
            )));
        }
        if !settings.grants.ports.is_empty() {
            return Err(Error::invalid(format_args!(
                "sandboxes' ports go through the server; leave out {}",
                names.ports
            )));
        }
        if !(1..=24 * 3600).contains(&settings.client_timeout.as_secs()) {
            return Err(Error::invalid(format_args!(
                "{} must be from a second to a day",
                names.client_timeout
            )));
        }
        listener::reserve_descriptors(&settings)?;
        let store = store::Store::open(ramet.config())?;
        let bound = TcpListener::bind(asked).and_then(|socket| Ok((socket.local_addr()?, socket)));
        let (address, listener) = bound.map_err(|why| {
            Error::invalid(format_args!("cannot listen on {asked}: {why}; change {}", names.listen))
        })?;
        settings.domain.get_or_insert_with(|| format!("localhost:{}", address.port()));
        Ok(Self {
            listener,
            address,
            sandboxes: Arc::new(Sandboxes::open(ramet, settings, store)?),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What a client must present.
    pub fn api_key(&self) -> &str {
        self.sandboxes.key.reveal()
    }

    /// Serves until the process ends. Nothing needs tidying then: sandboxes outlive it.
    pub fn run(self) -> Result<()> {
        self.listener.set_nonblocking(true)?;
        // This thread only moves bytes. Whatever waits for the manager gets a thread of its own.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(self.listener)?;
            tracing::info!(event = "listen", address = %self.address);
            tokio::spawn(self.sandboxes.clone().enforce_timeouts());
            tokio::spawn(sampling::sample_busy(self.sandboxes.clone()));
            listener::serve(
                listener,
                router::router(self.sandboxes.clone()),
                &self.sandboxes.settings,
            )
            .await
        })
    }
}
