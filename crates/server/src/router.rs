//! Decides what a request is for, checks its key or token, and logs the answer.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use tower::ServiceExt;

use crate::credentials::{self, API_KEY_HEADER, PORT_TOKEN_HEADER, TOKEN_HEADER};
use crate::error::{Error, Result};
use crate::extract::{MAX_JSON, header};
use crate::guest::{Guest, Purpose};
use crate::listener::ConnectionPermit;
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;
use crate::secret::Haystack;
use crate::{api, envd, proxy};

/// Where SDKs expect a sandbox's own API. Nothing in the guest is asked for it.
const ENVD_PORT: u16 = 49983;

#[derive(Clone)]
struct Dispatcher {
    sandboxes: Arc<Sandboxes>,
    api: Router,
    envd: Router,
}

pub fn router(sandboxes: Arc<Sandboxes>) -> Router {
    let api = api::router(sandboxes.clone());
    Router::new().fallback(dispatch).with_state(Dispatcher { sandboxes, api, envd: envd::router() })
}

/// The sandbox and the port that a request names, if it names one.
fn destination(headers: &HeaderMap, domain: &str) -> Result<Option<(String, u16)>> {
    // The name comes first: a page that one sandbox serves cannot then pose as another's.
    if let Some(named) = header(headers, "host").and_then(|host| parse_host(host, domain)) {
        return Ok(Some(named));
    }
    let Some(id) = header(headers, "e2b-sandbox-id") else { return Ok(None) };
    let port = header(headers, "e2b-sandbox-port").map_or(Ok(ENVD_PORT), str::parse);
    let port = port.map_err(|_| Error::invalid("E2b-Sandbox-Port must be a port number"))?;
    Ok(Some((id.into(), port)))
}

/// Reads `PORT-ID.domain`.
fn parse_host(host: &str, domain: &str) -> Option<(String, u16)> {
    let without_port = |name: &str| name.split(':').next().unwrap_or(name).to_ascii_lowercase();
    let (label, rest) = host.split_once('.')?;
    if without_port(rest) != without_port(domain) {
        return None;
    }
    let (port, id) = label.split_once('-')?;
    Some((id.to_ascii_lowercase(), port.parse().ok()?))
}

async fn dispatch(State(dispatcher): State<Dispatcher>, request: Request) -> Response {
    let started = Instant::now();
    let method = request.method().clone();
    let uri = request.uri().clone();
    let domain = dispatcher.sandboxes.settings.domain.as_deref().unwrap_or_default();
    let target = destination(request.headers(), domain);
    let is_within_limit = request.extensions().get::<ConnectionPermit>().is_some();
    let (api, outcome) = match &target {
        _ if !is_within_limit => ("api", dispatcher.refuse_connection(request).await),
        Err(error) => ("api", Err(error.clone())),
        Ok(Some((id, ENVD_PORT))) => ("sandbox", dispatcher.call_envd(Some(id), request).await),
        Ok(Some((id, port))) => ("port", dispatcher.call_port(id, *port, request).await),
        Ok(None) if uri.path() == "/files" => {
            ("sandbox", dispatcher.call_envd(None, request).await)
        }
        Ok(None) => ("api", dispatcher.call_api(request).await),
    };
    let response = outcome.into_response();
    dispatcher.sandboxes.metrics.answered(api, response.status());
    let path = uri.path();
    tracing::info!(
        event = "request",
        api,
        method = method.as_str(),
        path =
            if dispatcher.has_secret(path.as_bytes()) { "(holds a key or a token)" } else { path },
        sandbox = target.ok().flatten().map(|(id, _)| id),
        status = response.status().as_u16(),
        micros = u64::try_from(started.elapsed().as_micros()).unwrap_or(u64::MAX),
        error = response.extensions().get::<Error>().map(Error::to_string),
    );
    response
}

impl Dispatcher {
    async fn refuse_connection(&self, request: Request) -> Result<Response> {
        // Closing on unread bytes would reset the connection, and the client would miss the answer.
        _ = axum::body::to_bytes(request.into_body(), MAX_JSON).await;
        let settings = &self.sandboxes.settings;
        Err(Error::limit_reached(format_args!(
            "this server allows {} connections; close some, or raise {}",
            settings.max_connections, settings.names.max_connections
        )))
    }

    async fn call_api(&self, request: Request) -> Result<Response> {
        let headers = request.headers();
        let bearer = || header(headers, "authorization")?.strip_prefix("Bearer ");
        let offered = header(headers, API_KEY_HEADER).or_else(bearer);
        if request.uri().path() != "/healthz" && !self.sandboxes.key.matches(offered) {
            return Err(Error::unauthorized("give the E2B_API_KEY that `ramet serve` printed"));
        }
        Ok(self.api.clone().oneshot(request).await.into_response())
    }

    /// A signed URL names no sandbox. It belongs to the one whose token signed it.
    async fn call_envd(&self, id: Option<&str>, mut request: Request) -> Result<Response> {
        let candidates = match id {
            Some(id) => vec![self.sandboxes.get(id).map_err(|_| Error::not_running(id))?],
            None => self.sandboxes.all(),
        };
        let offered = header(request.headers(), TOKEN_HEADER);
        let signed = envd::Signed::of(&request)?;
        let opens = |sandbox: &Arc<Sandbox>| {
            let token = &sandbox.record().token;
            token.matches(offered) || signed.as_ref().is_some_and(|signed| signed.is_by(token))
        };
        let sandbox = candidates.into_iter().find(opens).ok_or_else(|| {
            Error::unauthorized(
                "give this sandbox's token in X-Access-Token, or a URL that it signed",
            )
        })?;
        // With this gone, the usual request holds nothing to compare with other sandboxes' tokens.
        request.headers_mut().remove(TOKEN_HEADER);
        let guest = self.prepare_for_guest(sandbox, &mut request)?;
        request.extensions_mut().insert(guest);
        Ok(self.envd.clone().oneshot(request).await.into_response())
    }

    async fn call_port(&self, id: &str, port: u16, mut request: Request) -> Result<Response> {
        let sandbox = self.sandboxes.get(id).map_err(|_| Error::not_running(id))?;
        let record = sandbox.record();
        if !record.spec.network.allow_public_traffic
            && !record.port_token.matches(header(request.headers(), PORT_TOKEN_HEADER))
        {
            return Err(Error::new(
                StatusCode::FORBIDDEN,
                format_args!(
                    "give this sandbox's traffic access token in {PORT_TOKEN_HEADER}, or create it \
                     with allow_public_traffic"
                ),
            ));
        }
        let guest = self.prepare_for_guest(sandbox, &mut request)?;
        proxy::forward(&guest, port, request).await
    }

    fn prepare_for_guest(&self, sandbox: Arc<Sandbox>, request: &mut Request) -> Result<Guest> {
        credentials::remove_from(request, |text| self.has_secret(text))?;
        Ok(Guest { sandboxes: self.sandboxes.clone(), sandbox, purpose: Purpose::Traffic })
    }

    /// Whether `text` holds the API key, or a token of any sandbox.
    fn has_secret(&self, text: &[u8]) -> bool {
        let text = Haystack::new(text);
        let has_token_of = |sandbox: &Arc<Sandbox>| {
            let record = sandbox.record();
            text.contains(&record.token) || text.contains(&record.port_token)
        };
        text.contains(&self.sandboxes.key)
            || (text.has_candidates() && self.sandboxes.all().iter().any(has_token_of))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_is_named_by_a_host_under_our_domain_or_else_by_headers() {
        let id = "e2b-sandbox-id";
        let port = "e2b-sandbox-port";
        for (headers, expected) in [
            (&[("host", "127.0.0.1:7")][..], None),
            (&[("host", "api-1.example.test")], None),
            (&[("host", "80-abc.other.test")], None),
            (&[("host", "80-ABC.Example.test:443")], Some(("abc", 80))),
            (&[("host", "80-abc.example.test"), (id, "other")], Some(("abc", 80))),
            (&[(id, "abc")], Some(("abc", ENVD_PORT))),
            (&[(id, "abc"), (port, "8080")], Some(("abc", 8080))),
        ] {
            let map =
                headers.iter().map(|(key, value)| (key.parse().unwrap(), value.parse().unwrap()));
            let found = destination(&map.collect(), "example.test:7").unwrap();
            assert_eq!(found, expected.map(|(id, port)| (id.to_owned(), port)), "{headers:?}");
        }
    }
}
