//! Content digests, and a reader that holds a stream to one.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use ring::digest::{Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// `sha256:HEX` or `sha512:HEX`. It is safe to use in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(bytes);
        Self::finish(context)
    }

    /// The digest and the length of all that `input` holds.
    pub fn of_stream(mut input: impl Read) -> io::Result<(Self, u64)> {
        let mut context = Context::new(&SHA256);
        let mut length = 0;
        let mut buffer = vec![0; 1 << 16];
        loop {
            match input.read(&mut buffer)? {
                0 => return Ok((Self::finish(context), length)),
                count => {
                    context.update(&buffer[..count]);
                    length += count as u64;
                }
            }
        }
    }

    pub(crate) fn finish(context: Context) -> Self {
        let name = if *context.algorithm() == SHA256 { "sha256" } else { "sha512" };
        let hex: String =
            context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Self(format!("{name}:{hex}"))
    }

    pub fn algorithm(&self) -> &str {
        &self.0[..6]
    }

    pub fn hex(&self) -> &str {
        &self.0[7..]
    }

    /// Wraps `input` so that it fails, rather than ends, unless its content has this digest and `size`.
    pub(crate) fn verify<R: Read>(&self, size: Option<u64>, input: R) -> Verified<R> {
        let context = Context::new(if self.algorithm() == "sha256" { &SHA256 } else { &SHA512 });
        Verified { input, context, expected: self.clone(), size, seen: 0 }
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split_once(':') {
            Some((name, hex))
                if [("sha256", 64), ("sha512", 128)].contains(&(name, hex.len()))
                    && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) =>
            {
                Ok(Self(text.to_owned()))
            }
            _ => Err(Error::Invalid(format!("{text:?} is not a sha256 or sha512 digest"))),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) struct Verified<R> {
    input: R,
    context: Context,
    expected: Digest,
    size: Option<u64>,
    seen: u64,
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.context.update(&buffer[..count]);
        self.seen += count as u64;
        let ended = count == 0 && !buffer.is_empty();
        let problem = match self.size {
            Some(size) if self.seen > size => format!("it is longer than its stated {size} bytes"),
            Some(size) if ended && self.seen < size => {
                format!("it is cut off after {} of {size} bytes", self.seen)
            }
            _ if !ended => return Ok(count),
            _ => match Digest::finish(self.context.clone()) {
                found if found == self.expected => return Ok(0),
                found => format!("its content has the digest {found}"),
            },
        };
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("{} is corrupt: {problem}", self.expected),
        ))
    }
}
