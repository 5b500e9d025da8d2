//! The front door: decides what a request is for, checks its key or token, and logs the answer.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tower::ServiceExt;

use crate::channel::Guest;
use crate::extract::{MAX_JSON, header};
use crate::fleet::{Fleet, Keep, Phase, Sandbox};
use crate::listener::Seat;
use crate::{Error, Result, api, inside, log, proxy};

/// Where SDKs expect a sandbox's own API. Nothing in the guest is asked for it.
const INSIDE_PORT: u16 = 49983;
pub const API_KEY: &str = "x-api-key";
pub const TOKEN: &str = "x-access-token";
pub const PORT_TOKEN: &str = "e2b-traffic-access-token";

#[derive(Clone)]
struct Door {
    fleet: Arc<Fleet>,
    api: Router,
    inside: Router,
}

pub fn router(fleet: Arc<Fleet>) -> Router {
    let door = Door { api: api::router(fleet.clone()), inside: inside::router(), fleet };
    Router::new().fallback(enter).with_state(door)
}

/// The sandbox and the port that a request names, if it names one.
fn destination(headers: &HeaderMap, domain: &str) -> Result<Option<(String, u16)>> {
    let host = header(headers, "host").unwrap_or_default().to_ascii_lowercase();
    let without_port = |name: &str| name.split(':').next().unwrap_or(name).to_ascii_lowercase();
    let by_name =
        host.split_once('.').filter(|(_, rest)| without_port(rest) == without_port(domain));
    let by_name = by_name.and_then(|(label, _)| label.split_once('-'));
    // The name comes first: a page that one sandbox serves cannot then pose as another's.
    if let Some((Ok(port), id)) = by_name.map(|(port, id)| (port.parse(), id)) {
        return Ok(Some((id.into(), port)));
    }
    let Some(id) = header(headers, "e2b-sandbox-id") else { return Ok(None) };
    let port = header(headers, "e2b-sandbox-port").map_or(Ok(INSIDE_PORT), str::parse);
    let port = port.map_err(|_| Error::invalid("E2b-Sandbox-Port must be a port number"))?;
    Ok(Some((id.into(), port)))
}

async fn enter(State(door): State<Door>, request: Request) -> Response {
    let (started, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
    let to = destination(request.headers(), door.fleet.settings.domain.as_deref().unwrap_or(""));
    let sandbox = to.as_ref().ok().and_then(|to| Some(to.as_ref()?.0.clone()));
    let (kind, outcome) = match to {
        _ if request.extensions().get::<Seat>().is_none() => ("api", door.turn_away(request).await),
        Err(error) => ("api", Err(error)),
        Ok(Some((id, INSIDE_PORT))) => ("sandbox", door.go_inside(Some(&id), request).await),
        Ok(Some((id, port))) => ("port", door.go_to_port(&id, port, request).await),
        Ok(None) if uri.path() == "/files" => ("sandbox", door.go_inside(None, request).await),
        Ok(None) => ("api", door.go_to_api(request).await),
    };
    let response = outcome.into_response();
    door.fleet.metrics.answered(kind, response.status());
    let facts = json!({
        "api": kind,
        "method": method.as_str(),
        "path": uri.path(),
        "sandbox": sandbox,
        "status": response.status().as_u16(),
        "micros": started.elapsed().as_micros(),
        "error": response.extensions().get::<Error>().map(Error::to_string),
    });
    log::event("request", facts);
    response
}

impl Door {
    async fn turn_away(&self, request: Request) -> Result<Response> {
        // Closing on unread bytes would reset the connection, and the client would miss the answer.
        _ = axum::body::to_bytes(request.into_body(), MAX_JSON).await;
        Err(Error::full(format_args!(
            "this server allows {} connections; close some, or raise --max-connections",
            self.fleet.settings.max_connections
        )))
    }

    async fn go_to_api(&self, request: Request) -> Result<Response> {
        let headers = request.headers();
        let bearer = || header(headers, "authorization")?.strip_prefix("Bearer ");
        let is_open = request.uri().path() == "/healthz";
        if !is_open && !self.fleet.key.matches(header(headers, API_KEY).or_else(bearer)) {
            return Err(Error::unauthorized("give the E2B_API_KEY that `ramet serve` printed"));
        }
        Ok(self.api.clone().oneshot(request).await.into_response())
    }

    /// A signed URL names no sandbox. It belongs to the one whose token signed it.
    async fn go_inside(&self, id: Option<&str>, mut request: Request) -> Result<Response> {
        let candidates = match id {
            Some(id) => vec![self.fleet.get(id).map_err(|_| Error::not_running(id))?],
            None => self.fleet.all(),
        };
        let (offered, signed) = (header(request.headers(), TOKEN), inside::Signed::of(&request)?);
        let opens = |sandbox: &Arc<Sandbox>| {
            let token = &sandbox.record().token;
            token.matches(offered) || signed.as_ref().is_some_and(|signed| signed.is_by(token))
        };
        let sandbox = candidates.into_iter().find(opens).ok_or_else(|| {
            Error::unauthorized(
                "give this sandbox's token in X-Access-Token, or a URL that it signed",
            )
        })?;
        // Asking whether it runs is not traffic that should wake it.
        let wake = request.uri().path() != "/health";
        request.extensions_mut().insert(self.guest(sandbox, wake).await?);
        Ok(self.inside.clone().oneshot(request).await.into_response())
    }

    async fn go_to_port(&self, id: &str, port: u16, request: Request) -> Result<Response> {
        let sandbox = self.fleet.get(id).map_err(|_| Error::not_running(id))?;
        let record = sandbox.record();
        if !record.spec.network.allow_public_traffic
            && !record.port_token.matches(header(request.headers(), PORT_TOKEN))
        {
            return Err(Error::new(
                axum::http::StatusCode::FORBIDDEN,
                format_args!(
                    "give this sandbox's traffic access token in {PORT_TOKEN}, or create it with \
                     allow_public_traffic"
                ),
            ));
        }
        proxy::forward(&self.guest(sandbox, true).await?, port, request).await
    }

    async fn guest(&self, sandbox: Arc<Sandbox>, wake: bool) -> Result<Guest> {
        let record = sandbox.record();
        if record.phase == Phase::Paused && record.spec.resume_on_traffic && wake {
            let sandbox = sandbox.clone();
            self.fleet.call(move |fleet| fleet.resume(&sandbox, None, Keep::Everything)).await?;
        }
        Ok(Guest { fleet: self.fleet.clone(), sandbox })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_is_named_by_a_host_under_our_domain_or_else_by_headers() {
        let (id, port) = ("e2b-sandbox-id", "e2b-sandbox-port");
        for (headers, expected) in [
            (&[("host", "127.0.0.1:7")][..], None),
            (&[("host", "api-1.example.test")], None),
            (&[("host", "80-abc.other.test")], None),
            (&[("host", "80-ABC.Example.test:443")], Some(("abc", 80))),
            (&[("host", "80-abc.example.test"), (id, "other")], Some(("abc", 80))),
            (&[(id, "abc")], Some(("abc", INSIDE_PORT))),
            (&[(id, "abc"), (port, "8080")], Some(("abc", 8080))),
        ] {
            let map =
                headers.iter().map(|(key, value)| (key.parse().unwrap(), value.parse().unwrap()));
            let found = destination(&map.collect(), "example.test:7").unwrap();
            assert_eq!(found, expected.map(|(id, port)| (id.to_owned(), port)), "{headers:?}");
        }
    }
}
