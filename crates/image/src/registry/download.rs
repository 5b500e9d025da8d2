//! A blob's bytes, asked for again from where a connection broke.

use std::io::{self, Read};

use ureq::BodyReader;
use ureq::http::{Method, StatusCode};

use super::client::{Client, RETRIES};
use crate::error::Result;
use crate::oci::Descriptor;

pub struct Download<'a> {
    client: &'a Client,
    url: String,
    size: u64,
    offset: u64,
    /// How far the last broken connection got, and how many in a row got no further.
    furthest: u64,
    failures: u32,
    body: Option<BodyReader<'static>>,
}

impl<'a> Download<'a> {
    pub fn start(client: &'a Client, blob: &Descriptor) -> Result<Self> {
        let url = client.url(&format!("blobs/{}", blob.digest));
        let mut download =
            Self { client, url, size: blob.size, offset: 0, furthest: 0, failures: 0, body: None };
        download.body = Some(download.request()?);
        Ok(download)
    }

    fn request(&self) -> Result<BodyReader<'static>> {
        let response = self.client.call(Method::GET, &self.url, |agent, mut request| {
            if self.offset > 0 {
                request = request.header("Range", format!("bytes={}-", self.offset));
            }
            agent.run(request.body(())?)
        })?;
        // A server that knows nothing of ranges sends the whole blob again.
        let repeated =
            if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { self.offset };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(repeated), &mut io::sink())?;
        Ok(body)
    }

    fn cut_off(&self, error: &dyn std::error::Error) -> io::Error {
        io::Error::other(format!(
            "the download from {} was cut off after {} of {} bytes ({error}); try again",
            self.client.reference.registry, self.offset, self.size
        ))
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let body = self.body.take().map_or_else(|| self.request(), Ok);
            let mut body = body.map_err(|error| self.cut_off(&error))?;
            match body.read(buffer) {
                Ok(count) => {
                    self.offset += count as u64;
                    self.body = Some(body);
                    return Ok(count);
                }
                Err(error) => {
                    self.failures = if self.offset > self.furthest { 0 } else { self.failures + 1 };
                    self.furthest = self.offset;
                    if self.failures > RETRIES {
                        return Err(self.cut_off(&error));
                    }
                }
            }
        }
    }
}
