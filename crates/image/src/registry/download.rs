//! A blob's bytes, asked for again from where a connection broke.

use std::io::{self, Read};

use ureq::BodyReader;
use ureq::http::Method;

use super::{RETRIES, Registry};
use crate::{Descriptor, Result};

pub struct Download<'a> {
    registry: &'a Registry,
    url: String,
    size: u64,
    offset: u64,
    /// How far the last broken connection got, and how many in a row got no further.
    furthest: u64,
    failures: u32,
    body: Option<BodyReader<'static>>,
}

impl<'a> Download<'a> {
    pub fn start(registry: &'a Registry, blob: &Descriptor) -> Result<Self> {
        let (url, size) = (registry.url(&format!("blobs/{}", blob.digest)), blob.size);
        let this = Self { registry, url, size, offset: 0, furthest: 0, failures: 0, body: None };
        Ok(Self { body: Some(this.request()?), ..this })
    }

    fn request(&self) -> Result<BodyReader<'static>> {
        let response = self.registry.call(Method::GET, &self.url, |request| {
            let request = if self.offset > 0 {
                request.header("Range", format!("bytes={}-", self.offset))
            } else {
                request
            };
            self.registry.agent.run(request.body(())?)
        })?;
        let repeated = if response.status() == 206 { 0 } else { self.offset };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(repeated), &mut io::sink())?;
        Ok(body)
    }

    fn cut_off(&self, error: &dyn std::error::Error) -> io::Error {
        io::Error::other(format!(
            "the download from {} was cut off after {} of {} bytes ({error}); try again",
            self.registry.reference.registry, self.offset, self.size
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
