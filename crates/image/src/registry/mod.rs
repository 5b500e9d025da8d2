//! The OCI distribution protocol for one repository, with logins and retries.

mod download;

use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ureq::http::{Method, Request, Response, request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, BodyReader, SendBody};

use self::download::Download;
use crate::oci::{self, ACCEPTED_TYPES, MANIFEST_TYPE};
use crate::reference::{DOCKER_HUB, is_loopback};
use crate::{Credentials, Descriptor, Digest, Error, Manifest, Reference, Result, auth};

const RETRIES: u32 = 4;
const FIRST_RETRY: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(60);
/// A registry may hash and move a large blob before it answers.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(900);

type Login = dyn Fn(&str) -> Result<Option<Credentials>> + Send + Sync;

pub struct Registry {
    reference: Reference,
    /// Scheme and host, with no final slash.
    origin: String,
    agent: Agent,
    login: Box<Login>,
    authorization: Mutex<Option<String>>,
}

impl Registry {
    /// Connects lazily. `login` is given the registry's name, and only once the registry asks.
    pub fn new(
        reference: Reference,
        login: impl Fn(&str) -> Result<Option<Credentials>> + Send + Sync + 'static,
    ) -> Self {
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
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(PATIENCE))
            .timeout_per_write(Some(PATIENCE));
        if is_loopback(&reference.registry) {
            config = config.proxy(None);
        }
        let host = if reference.registry == DOCKER_HUB {
            "registry-1.docker.io"
        } else {
            &reference.registry
        };
        let origin = format!("{}://{host}", if reference.tls { "https" } else { "http" });
        Self {
            reference,
            origin,
            agent: config.build().into(),
            login: Box::new(login),
            authorization: Mutex::default(),
        }
    }

    /// The document that the reference names, which may be an index, and its digest.
    pub(crate) fn top_document(&self) -> Result<(Digest, Vec<u8>)> {
        if let Some(digest) = &self.reference.digest {
            return Ok((digest.clone(), self.document(digest)?));
        }
        let bytes = oci::read_document(self.get_manifest(&self.reference.version())?)?;
        Ok((Digest::of(&bytes), bytes))
    }

    pub(crate) fn document(&self, digest: &Digest) -> Result<Vec<u8>> {
        oci::read_document(digest.verify(None, self.get_manifest(&digest.to_string())?))
    }

    /// The manifest that the reference names.
    pub fn manifest(&self) -> Result<Manifest> {
        oci::parse("the manifest", &self.top_document()?.1)
    }

    fn get_manifest(&self, version: &str) -> Result<BodyReader<'static>> {
        let response =
            self.call(Method::GET, &self.url(&format!("manifests/{version}")), |request| {
                self.agent.run(request.header("Accept", ACCEPTED_TYPES).body(())?)
            })?;
        Ok(response.into_body().into_reader())
    }

    /// A blob's content. Reading fails at the end, at the latest, if it does not match `blob`.
    pub fn blob(&self, blob: &Descriptor) -> Result<impl Read + Send + use<'_>> {
        Ok(blob.digest.verify(Some(blob.size), Download::start(self, blob)?))
    }

    pub fn has_blob(&self, digest: &Digest) -> Result<bool> {
        match self.call(Method::HEAD, &self.url(&format!("blobs/{digest}")), |request| {
            self.agent.run(request.body(())?)
        }) {
            Err(Error::NotFound(_)) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Uploads a blob. `open` gives its content from the start, once for each attempt.
    pub fn push_blob<R: Read>(
        &self,
        blob: &Descriptor,
        mut open: impl FnMut() -> io::Result<R>,
    ) -> Result<()> {
        // A failed upload cannot be sent again to the same place, so the whole exchange is retried.
        retry(|| {
            let started =
                self.call_once(&Method::POST, &self.url("blobs/uploads/"), &mut |request| {
                    self.agent.run(request.body(&[][..])?)
                })?;
            let location = started
                .headers()
                .get("Location")
                .and_then(|value| value.to_str().ok())
                .ok_or_else(|| {
                    Error::Invalid(format!(
                        "{} gave no place to upload to",
                        self.reference.registry
                    ))
                })?;
            let base = if location.starts_with('/') { self.origin.as_str() } else { "" };
            let url = format!(
                "{base}{location}{}digest={}",
                if location.contains('?') { '&' } else { '?' },
                blob.digest
            );
            self.call_once(&Method::PUT, &url, &mut |request| {
                let mut content = open()?;
                let request = request
                    .header("Content-Type", "application/octet-stream")
                    .header("Content-Length", blob.size)
                    .body(SendBody::from_reader(&mut content))?;
                self.agent.run(
                    self.agent
                        .configure_request(request)
                        .timeout_per_read(Some(UPLOAD_PATIENCE))
                        .build(),
                )
            })
        })
        .map(drop)
    }

    /// Publishes `manifest` under the reference, once its blobs are there.
    pub fn push_manifest(&self, manifest: &Manifest) -> Result<Digest> {
        let document = serde_json::json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": manifest.config,
            "layers": manifest.layers,
        })
        .to_string();
        self.call(
            Method::PUT,
            &self.url(&format!("manifests/{}", self.reference.version())),
            |request| {
                self.agent.run(request.header("Content-Type", MANIFEST_TYPE).body(&document)?)
            },
        )?;
        Ok(Digest::of(document.as_bytes()))
    }

    fn url(&self, path: &str) -> String {
        format!("{}/v2/{}/{path}", self.origin, self.reference.repository)
    }

    fn call(
        &self,
        method: Method,
        url: &str,
        mut send: impl FnMut(request::Builder) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>> {
        retry(|| self.call_once(&method, url, &mut send))
    }

    /// Sends a request, and once more after logging in if the registry asks. Tokens expire, so it may ask at any time.
    fn call_once(
        &self,
        method: &Method,
        url: &str,
        send: &mut dyn FnMut(request::Builder) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>> {
        let registry = || self.reference.registry.clone();
        let authorization = || self.authorization.lock().unwrap_or_else(PoisonError::into_inner);
        // Uploads may be sent on to a storage service, which must not see the login. Redirects drop it too.
        let is_registry = url.strip_prefix(&self.origin).is_some_and(|path| path.starts_with('/'));
        let mut attempt = || {
            let mut request = Request::builder().method(method).uri(url);
            if let Some(value) = authorization().as_ref().filter(|_| is_registry) {
                request = request.header("Authorization", value);
            }
            send(request)
                .map_err(|error| Error::Unreachable { registry: registry(), error: error.into() })
        };
        let mut response = attempt()?;
        let mut login = "access";
        if response.status() == 401 && is_registry && self.is_own(&response) {
            let challenge = response
                .headers()
                .get("WWW-Authenticate")
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default();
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
                let detail = io::read_to_string(response.into_body().into_reader().take(400))
                    .unwrap_or_default();
                Err(Error::Status { registry: registry(), status, detail })
            }
        }
    }

    /// Whether the registry itself answered. A host that it redirected to has no claim on the login.
    fn is_own(&self, response: &Response<Body>) -> bool {
        let host =
            ureq::ResponseExt::get_uri(response).authority().map(|authority| authority.as_str());
        host == self.origin.split_once("://").map(|(_, host)| host)
    }
}

fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for failures in 0..RETRIES {
        match attempt() {
            Err(Error::Status { status: 408 | 429 | 500..600, .. }) => {}
            Err(Error::Unreachable { error, .. })
                if matches!(
                    *error,
                    ureq::Error::Io(_) | ureq::Error::Timeout(_) | ureq::Error::ConnectionFailed
                ) => {}
            result => return result,
        }
        std::thread::sleep(FIRST_RETRY * (1 << failures));
    }
    attempt()
}
