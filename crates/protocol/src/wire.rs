//! Messages on a byte stream: a 32-bit length, then postcard.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Room for a command line as long as Linux takes.
pub const MAX_MESSAGE: usize = 4 << 20;
pub const PREFIX: usize = size_of::<u32>();

/// Appends one message to `buffer`.
pub fn encode<T: Serialize>(message: &T, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; PREFIX]);
    postcard::to_io(message, &mut *buffer).expect("messages are plain data");
    // A length that does not fit is far past the limit, which the receiver enforces.
    let length = u32::try_from(buffer.len() - start - PREFIX).unwrap_or(u32::MAX);
    buffer[start..start + PREFIX].copy_from_slice(&length.to_le_bytes());
}

/// The message at the front of `buffer` and its encoded size, once all of it has arrived.
pub fn decode<'a, T: Deserialize<'a>>(buffer: &'a [u8]) -> io::Result<Option<(T, usize)>> {
    let Some((prefix, rest)) = buffer.split_first_chunk() else { return Ok(None) };
    let Some(body) = rest.get(..body_length(*prefix)?) else { return Ok(None) };
    Ok(Some((parse(body)?, PREFIX + body.len())))
}

pub fn send<T: Serialize>(mut to: impl Write, message: &T) -> io::Result<()> {
    let mut buffer = Vec::new();
    encode(message, &mut buffer);
    to.write_all(&buffer)
}

/// Reads one message, and no byte past it.
pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut prefix = [0; PREFIX];
    from.read_exact(&mut prefix)?;
    let mut body = vec![0; body_length(prefix)?];
    from.read_exact(&mut body)?;
    parse(&body)
}

fn body_length(prefix: [u8; PREFIX]) -> io::Result<usize> {
    match u32::from_le_bytes(prefix) as usize {
        length @ ..=MAX_MESSAGE => Ok(length),
        length => Err(invalid(format!("a message of {length} bytes is past the 4 MiB limit"))),
    }
}

fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| invalid(format!("malformed message: {error}")))
}

pub(crate) fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}
