//! Takes connections, and bounds how many there are and how long each may keep the server waiting.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::serve::Listener;
use futures_util::TryFutureExt;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::ServiceExt;
use tower_http::timeout::{TimeoutBody, TimeoutError};

use crate::error::{Error, Result};
use crate::settings::Settings;

/// Connections past the limit that are being told so. Any more are closed unanswered.
const MAX_REFUSED: usize = 256;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection has two for its socket, and one for its stream into a guest.
const DESCRIPTORS_EACH: u64 = 3;
/// When the kernel starts to ask whether the client of a silent WebSocket is still there.
const PROBE_AFTER: Duration = Duration::from_secs(60);

/// One of the connections that the server allows. A request that lacks this extension is past the limit.
#[derive(Clone)]
pub struct ConnectionPermit {
    _permit: Arc<OwnedSemaphorePermit>,
}

/// Marks a response that may lie unread: an SDK reads a background command only once it is awaited.
#[derive(Clone)]
pub struct MayStayUnread;

/// Lifts this process's limit on descriptors, so that connections cannot use them up.
pub fn reserve_descriptors(settings: &Settings) -> Result<()> {
    let connections = settings.max_connections;
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let needed = (u64::from(connections) + MAX_REFUSED as u64) * DESCRIPTORS_EACH;
    if let Some(most) = most.filter(|most| *most < needed) {
        return Err(Error::invalid(format_args!(
            "{connections} connections need {needed} descriptors, and `ulimit -Hn` allows {most}; \
             raise it, or lower {}",
            settings.names.max_connections
        )));
    }
    let lifted = Rlimit { current: most, maximum: most };
    rustix::process::setrlimit(Resource::Nofile, lifted).map_err(Error::failed)
}

pub async fn serve(mut listener: TcpListener, router: Router, settings: &Settings) -> ! {
    let permits = Arc::new(Semaphore::new(settings.max_connections as usize));
    let refusals = Arc::new(Semaphore::new(MAX_REFUSED));
    let why = format_args!(
        "the rest of the request did not come; send it sooner, or raise {}",
        settings.names.client_timeout
    );
    let service = Service {
        router,
        timeout: settings.client_timeout,
        timed_out: Error::new(StatusCode::REQUEST_TIMEOUT, why),
    };
    loop {
        let (socket, _) = Listener::accept(&mut listener).await;
        if let Ok(permit) = permits.clone().try_acquire_owned() {
            let permit = ConnectionPermit { _permit: Arc::new(permit) };
            tokio::spawn(service.clone().serve_connection(socket, Some(permit)));
        } else if let Ok(permit) = refusals.clone().try_acquire_owned() {
            let refusal = service.clone().serve_connection(socket, None);
            tokio::spawn(async move {
                _ = tokio::time::timeout(REFUSAL_TIMEOUT, refusal).await;
                drop(permit);
            });
        }
    }
}

#[derive(Clone)]
struct Service {
    router: Router,
    timeout: Duration,
    /// What a handler finds in place of the rest of a body that stopped coming.
    timed_out: Error,
}

impl Service {
    async fn serve_connection(
        self,
        socket: TcpStream,
        permit: Option<ConnectionPermit>,
    ) -> std::io::Result<()> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
        let control = Arc::new(socket.as_fd().try_clone_to_owned()?);
        let timeout = self.timeout;
        let mut http = http1::Builder::new();
        // The wait for a head starts when the answer before it ends, so this limits idleness too.
        http.timer(TokioTimer::new()).header_read_timeout(timeout).keep_alive(permit.is_some());

        let answer = move |request: Request<Incoming>| {
            let mut request = request.map(|body| self.limit_silence(body));
            if let Some(permit) = &permit {
                request.extensions_mut().insert(permit.clone());
            }
            let control = control.clone();
            self.router.clone().oneshot(request).map_ok(move |response| {
                let may_stay_unread = response.extensions().get::<MayStayUnread>().is_some();
                limit_unread(&control, if may_stay_unread { Duration::ZERO } else { timeout });
                response
            })
        };
        let connection =
            http.serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer));
        connection.with_upgrades().await.map_err(std::io::Error::other)
    }

    fn limit_silence(&self, body: Incoming) -> Body {
        // Wrapped, an absent body would pass for one of unknown length.
        if body.is_end_stream() {
            return Body::empty();
        }
        let timed_out = self.timed_out.clone();
        Body::new(TimeoutBody::new(self.timeout, body).map_err(move |error| {
            if error.is::<TimeoutError>() { timed_out.clone().into() } else { error }
        }))
    }
}

/// The kernel ends a connection whose client takes no byte for this long. Zero is no limit.
fn limit_unread(socket: &OwnedFd, timeout: Duration) {
    let millis = i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX);
    _ = sockopt::set_tcp_user_timeout(socket, millis.cast_unsigned());
}
