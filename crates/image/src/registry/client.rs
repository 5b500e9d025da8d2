//! HTTP requests to one registry, with logins and retries.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use ureq::http::{Method, Request, Response, request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Body};

use super::auth::{self, MAX_REDIRECTS};
use super::resolver::LocalhostResolver;
use crate::credentials::Credentials;
use crate::error::{Error, Result};
use crate::reference::{DOCKER_HUB, Reference, is_loopback};

pub const RETRIES: u32 = 4;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
/// If a registry asks for a longer wait, the user is told so instead.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// For each read and each write.
const IO_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a failed response is shown.
const MAX_DETAIL: u64 = 400;

type Login = dyn Fn(&str) -> Result<Option<Credentials>> + Send + Sync;
type Sent = Result<Response<Body>, ureq::Error>;

pub struct Client {
    pub reference: Reference,
    /// Scheme and host, with no final slash.
    pub base_url: String,
    /// Whether tokens are asked for with the right to push.
    pub is_pushing: bool,
    agent: Agent,
    login: Box<Login>,
    authorization: Mutex<Option<String>>,
}

impl Client {
    pub fn new(reference: Reference, login: Box<Login>) -> Self {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but aws-lc runs code before main"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(reference.tls)
            .http_status_as_error(false)
            // ureq would keep the login for another port of the same host, or drop it always.
            .max_redirects(0)
            .user_agent(concat!("ramet/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(IO_TIMEOUT))
            .timeout_per_write(Some(IO_TIMEOUT));
        if is_loopback(&reference.registry) {
            config = config.proxy(None);
        }
        let host = if reference.registry == DOCKER_HUB {
            "registry-1.docker.io"
        } else {
            &reference.registry
        };
        let scheme = if reference.tls { "https" } else { "http" };
        let base_url = format!("{scheme}://{host}");
        Self {
            reference,
            base_url,
            is_pushing: false,
            agent: Agent::with_parts(
                config.build(),
                DefaultConnector::new(),
                LocalhostResolver::default(),
            ),
            login,
            authorization: Mutex::default(),
        }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}/v2/{}/{path}", self.base_url, self.reference.repository)
    }

    /// `send` completes the request, and runs it.
    pub fn call(
        &self,
        method: Method,
        url: &str,
        mut send: impl FnMut(&Agent, request::Builder) -> Sent,
    ) -> Result<Response<Body>> {
        retry(|| self.call_once(&method, url, &mut send))
    }

    /// Sends a request, and once more after logging in if the registry asks. Tokens expire, so it may ask at any time.
    pub fn call_once(
        &self,
        method: &Method,
        url: &str,
        send: &mut dyn FnMut(&Agent, request::Builder) -> Sent,
    ) -> Result<Response<Body>> {
        let registry = || self.reference.registry.clone();
        let (mut response, is_from_registry) = self.send_following_redirects(method, url, send)?;
        let mut login = "access";
        // A host that the registry redirected to has no claim on the login.
        if response.status() == 401 && is_from_registry {
            let challenge = header(&response, "WWW-Authenticate").unwrap_or_default();
            let credentials = (self.login)(&self.reference.registry)?;
            login = if credentials.is_some() { "the stored login" } else { "anonymous access" };
            let actions = if method.is_safe() && !self.is_pushing { "pull" } else { "pull,push" };
            if let Some(value) = auth::answer(
                &self.agent,
                &self.reference,
                challenge,
                actions,
                credentials.as_ref(),
            )? {
                *self.authorization() = Some(value);
                (response, _) = self.send_following_redirects(method, url, send)?;
            }
        }
        if let (429 | 503, Some(wait)) = (response.status().as_u16(), retry_after(&response)) {
            return Err(Error::Busy { registry: registry(), wait });
        }
        match response.status().as_u16() {
            200..300 => Ok(response),
            401 | 403 => Err(Error::Refused {
                registry: registry(),
                repository: self.reference.repository.clone(),
                login,
            }),
            404 if url.contains("/manifests/") => Err(Error::NotFound(self.reference.to_string())),
            404 => Err(Error::NotFound(format!("a blob of {}", self.reference))),
            status => {
                let detail =
                    io::read_to_string(response.into_body().into_reader().take(MAX_DETAIL))
                        .unwrap_or_default();
                Err(Error::Status { registry: registry(), status, detail })
            }
        }
    }

    /// Also returns whether it was the registry itself that answered.
    fn send_following_redirects(
        &self,
        method: &Method,
        url: &str,
        send: &mut dyn FnMut(&Agent, request::Builder) -> Sent,
    ) -> Result<(Response<Body>, bool)> {
        let unreachable = |source: ureq::Error| Error::Unreachable {
            registry: self.reference.registry.clone(),
            source: source.into(),
        };
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            // Blobs may be with a storage service, which must not see the login.
            let is_registry =
                url.strip_prefix(&self.base_url).is_some_and(|path| path.starts_with('/'));
            let mut request = Request::builder().method(method).uri(&url);
            if is_registry && let Some(value) = &*self.authorization() {
                request = request.header("Authorization", value);
            }
            let response = send(&self.agent, request).map_err(unreachable)?;
            match location(&response, &url).filter(|_| response.status().is_redirection()) {
                Some(next) => url = next,
                None => return Ok((response, is_registry)),
            }
        }
        Err(unreachable(ureq::Error::TooManyRedirects))
    }

    fn authorization(&self) -> MutexGuard<'_, Option<String>> {
        self.authorization.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The absolute URL that the answer to a request for `url` points to.
pub fn location(response: &Response<Body>, url: &str) -> Option<String> {
    let target = header(response, "Location")?;
    let (scheme, rest) = url.split('?').next()?.split_once("://")?;
    Some(if target.starts_with("https://") || target.starts_with("http://") {
        target.into()
    } else if target.starts_with("//") {
        format!("{scheme}:{target}")
    } else if target.starts_with('/') {
        format!("{scheme}://{}{target}", rest.split('/').next()?)
    } else {
        format!("{scheme}://{}/{target}", rest.rsplit_once('/')?.0)
    })
}

/// It is given in seconds, or as a date.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let value = header(response, "Retry-After")?;
    let from_date = || {
        let date = httpdate::parse_http_date(value).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    };
    value.parse().map(Duration::from_secs).ok().or_else(from_date)
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for failures in 0..RETRIES {
        let mut delay = FIRST_RETRY_DELAY * (1 << failures);
        match attempt() {
            Err(Error::Busy { wait, .. }) if wait <= MAX_RETRY_DELAY => delay = delay.max(wait),
            Err(Error::Status { status: 408 | 429 | 500..600, .. }) => {}
            Err(Error::Unreachable { source, .. })
                if matches!(
                    *source,
                    ureq::Error::Io(_) | ureq::Error::Timeout(_) | ureq::Error::ConnectionFailed
                ) => {}
            result => return result,
        }
        std::thread::sleep(delay);
    }
    attempt()
}
