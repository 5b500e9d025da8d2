//! HTTP requests to one registry, with logins and retries.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ureq::http::{Method, Request, Response, request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::auth;
use crate::credentials::Credentials;
use crate::error::{Error, Result};
use crate::reference::{DOCKER_HUB, Reference, is_loopback};

pub const RETRIES: u32 = 4;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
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
            agent: config.build().into(),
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
        let authorization = || self.authorization.lock().unwrap_or_else(PoisonError::into_inner);
        // Uploads may be sent on to a storage service, which must not see the login. Redirects drop it too.
        let is_registry =
            url.strip_prefix(&self.base_url).is_some_and(|path| path.starts_with('/'));
        let mut attempt = || {
            let mut request = Request::builder().method(method).uri(url);
            if is_registry && let Some(value) = &*authorization() {
                request = request.header("Authorization", value);
            }
            send(&self.agent, request)
                .map_err(|error| Error::Unreachable { registry: registry(), source: error.into() })
        };
        let mut response = attempt()?;
        let mut login = "access";
        if response.status() == 401 && is_registry && self.is_own(&response) {
            let challenge = header(&response, "WWW-Authenticate").unwrap_or_default();
            let credentials = (self.login)(&self.reference.registry)?;
            login = if credentials.is_some() { "the stored login" } else { "anonymous access" };
            let actions = if method.is_safe() { "pull" } else { "pull,push" };
            if let Some(value) = auth::answer(
                &self.agent,
                &self.reference,
                challenge,
                actions,
                credentials.as_ref(),
            )? {
                *authorization() = Some(value);
                response = attempt()?;
            }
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

    /// Whether the registry itself answered. A host that it redirected to has no claim on the login.
    fn is_own(&self, response: &Response<Body>) -> bool {
        let host =
            ureq::ResponseExt::get_uri(response).authority().map(|authority| authority.as_str());
        host == self.base_url.split_once("://").map(|(_, host)| host)
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for failures in 0..RETRIES {
        match attempt() {
            Err(Error::Status { status: 408 | 429 | 500..600, .. }) => {}
            Err(Error::Unreachable { source, .. })
                if matches!(
                    *source,
                    ureq::Error::Io(_) | ureq::Error::Timeout(_) | ureq::Error::ConnectionFailed
                ) => {}
            result => return result,
        }
        std::thread::sleep(FIRST_RETRY_DELAY * (1 << failures));
    }
    attempt()
}
