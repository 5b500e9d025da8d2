//! Takes connections, and bounds how many there are and how long each may keep the server waiting.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::serve::Listener;
use futures_util::TryFutureExt;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::ServiceExt;
use tower_http::timeout::TimeoutBody;

use crate::{Error, Result, Settings};

/// Connections past the limit that are being told so. Any more are closed unanswered.
const MOST_REFUSED: usize = 256;
const REFUSAL_TIME: Duration = Duration::from_secs(5);
/// A connection has two for its socket, and one for its stream into a guest.
const DESCRIPTORS_EACH: u64 = 3;
/// When the kernel starts to ask whether the client of a silent WebSocket is still there.
const PROBE_AFTER: Duration = Duration::from_secs(60);

/// A place among `--max-connections`. A request that lacks this extension is past the limit.
#[derive(Clone)]
pub struct Seat {
    _permit: Arc<OwnedSemaphorePermit>,
}

/// Marks a response that may lie unread: an SDK reads a background command only once it is awaited.
#[derive(Clone)]
pub struct Unhurried;

/// Lifts this process's limit on descriptors, so that connections cannot use them up.
pub fn reserve_descriptors(connections: u32) -> Result<()> {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let needed = (u64::from(connections) + MOST_REFUSED as u64) * DESCRIPTORS_EACH;
    if let Some(most) = most.filter(|most| *most < needed) {
        return Err(Error::invalid(format_args!(
            "{connections} connections need {needed} descriptors, and `ulimit -Hn` allows {most}; \
             raise it, or lower --max-connections"
        )));
    }
    let lifted = Rlimit { current: most, maximum: most };
    rustix::process::setrlimit(Resource::Nofile, lifted).map_err(Error::failed)
}

pub async fn serve(mut listener: TcpListener, router: Router, settings: &Settings) -> ! {
    let seats = Arc::new(Semaphore::new(settings.max_connections as usize));
    let refusals = Arc::new(Semaphore::new(MOST_REFUSED));
    loop {
        let (socket, _) = Listener::accept(&mut listener).await;
        let talk = |seat| converse(socket, router.clone(), seat, settings.client_timeout);
        if let Ok(permit) = seats.clone().try_acquire_owned() {
            tokio::spawn(talk(Some(Seat { _permit: Arc::new(permit) })));
        } else if let Ok(permit) = refusals.clone().try_acquire_owned() {
            let refusal = tokio::time::timeout(REFUSAL_TIME, talk(None));
            tokio::spawn(async move { (refusal.await, permit) });
        }
    }
}

async fn converse(
    socket: TcpStream,
    router: Router,
    seat: Option<Seat>,
    patience: Duration,
) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
    let (control, is_seated) = (Arc::new(socket.as_fd().try_clone_to_owned()?), seat.is_some());
    let answer = move |request: Request<Incoming>| {
        // Wrapped, an absent body would pass for one of unknown length.
        let mut request = request.map(|body| match body.is_end_stream() {
            true => Body::empty(),
            false => Body::new(TimeoutBody::new(patience, body)),
        });
        seat.iter().for_each(|seat| _ = request.extensions_mut().insert(seat.clone()));
        let control = control.clone();
        router.clone().oneshot(request).map_ok(move |response| {
            let is_unhurried = response.extensions().get::<Unhurried>().is_some();
            limit_unread(&control, if is_unhurried { Duration::ZERO } else { patience });
            response
        })
    };
    let mut http = http1::Builder::new();
    // The wait for a head starts when the answer before it ends, so this limits idleness too.
    http.timer(TokioTimer::new()).header_read_timeout(patience).keep_alive(is_seated);
    let connection =
        http.serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer));
    connection.with_upgrades().await.map_err(std::io::Error::other)
}

/// The kernel ends a connection whose client takes no byte for this long. Zero is no limit.
fn limit_unread(socket: &OwnedFd, patience: Duration) {
    let millis = i32::try_from(patience.as_millis()).unwrap_or(i32::MAX);
    _ = sockopt::set_tcp_user_timeout(socket, millis.cast_unsigned());
}
