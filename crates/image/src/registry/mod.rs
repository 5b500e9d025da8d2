//! The OCI distribution protocol for one repository: its manifests and its blobs.

mod auth;
mod client;
mod download;
mod resolver;

use std::io::{self, Read};
use std::time::Duration;

use ureq::http::Method;
use ureq::{BodyReader, SendBody};

use self::client::{Client, retry};
use self::download::Download;
use crate::credentials::Credentials;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::oci::{self, ACCEPTED_TYPES, Descriptor, MANIFEST_TYPE, Manifest};
use crate::reference::Reference;

/// A registry may hash and move a large blob before it answers.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Registry {
    client: Client,
}

impl Registry {
    /// Connects lazily. `login` is given the registry's name, and only once the registry asks.
    pub fn new(
        reference: Reference,
        login: impl Fn(&str) -> Result<Option<Credentials>> + Send + Sync + 'static,
    ) -> Self {
        Self { client: Client::new(reference, Box::new(login)) }
    }

    /// Logs in with the right to push from the first request on. Some registries refuse even to say
    /// that a new repository lacks a blob, to a token that may only pull.
    pub fn for_pushing(mut self) -> Self {
        self.client.is_pushing = true;
        self
    }

    /// The document that the reference names, which may be an index, and its digest.
    pub(crate) fn top_document(&self) -> Result<(Digest, Vec<u8>)> {
        let reference = &self.client.reference;
        if let Some(digest) = &reference.digest {
            return Ok((digest.clone(), self.document(digest)?));
        }
        let bytes = oci::read_document(self.get_manifest(&reference.version())?)?;
        Ok((Digest::of(&bytes), bytes))
    }

    pub(crate) fn document(&self, digest: &Digest) -> Result<Vec<u8>> {
        oci::read_document(digest.verify(None, self.get_manifest(&digest.to_string())?))
    }

    /// The manifest that the reference names.
    pub fn manifest(&self) -> Result<Manifest> {
        let (_, document) = self.top_document()?;
        oci::parse("the manifest", &document)
    }

    fn get_manifest(&self, version: &str) -> Result<BodyReader<'static>> {
        let url = self.client.url(&format!("manifests/{version}"));
        let response = self.client.call(Method::GET, &url, |agent, request| {
            agent.run(request.header("Accept", ACCEPTED_TYPES).body(())?)
        })?;
        Ok(response.into_body().into_reader())
    }

    /// A blob's content. Reading fails at the end, at the latest, if it does not match `blob`.
    pub fn blob(&self, blob: &Descriptor) -> Result<impl Read + Send + use<'_>> {
        Ok(blob.digest.verify(Some(blob.size), Download::start(&self.client, blob)?))
    }

    pub fn has_blob(&self, digest: &Digest) -> Result<bool> {
        let url = self.client.url(&format!("blobs/{digest}"));
        match self.client.call(Method::HEAD, &url, |agent, request| agent.run(request.body(())?)) {
            Ok(_) => Ok(true),
            Err(Error::NotFound(_)) => Ok(false),
            Err(error) => Err(error),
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
            let url = self.start_upload(&blob.digest)?;
            self.client.call_once(&Method::PUT, &url, &mut |agent, request| {
                let mut content = open()?;
                let request = request
                    .header("Content-Type", "application/octet-stream")
                    .header("Content-Length", blob.size)
                    .body(SendBody::from_reader(&mut content))?;
                let request = agent.configure_request(request);
                agent.run(request.timeout_per_read(Some(UPLOAD_TIMEOUT)).build())
            })?;
            Ok(())
        })
    }

    /// Returns the URL to send the blob to.
    fn start_upload(&self, digest: &Digest) -> Result<String> {
        let client = &self.client;
        let url = client.url("blobs/uploads/");
        let response = client.call_once(&Method::POST, &url, &mut |agent, request| {
            agent.run(request.body(&[][..])?)
        })?;
        let Some(location) = client::location(&response, &url) else {
            let registry = &client.reference.registry;
            return Err(Error::Invalid(format!("{registry} gave no place to upload to")));
        };
        let separator = if location.contains('?') { '&' } else { '?' };
        Ok(format!("{location}{separator}digest={digest}"))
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
        let url = self.client.url(&format!("manifests/{}", self.client.reference.version()));
        self.client.call(Method::PUT, &url, |agent, request| {
            agent.run(request.header("Content-Type", MANIFEST_TYPE).body(&document)?)
        })?;
        Ok(Digest::of(document.as_bytes()))
    }
}
