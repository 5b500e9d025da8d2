//! A stream to a guest's agent. The guest is hostile: each message and each wait has a bound.

use std::time::Duration;

use ramet_protocol::wire;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::{Error, Result};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const READ_SIZE: usize = 64 << 10;

pub struct Channel {
    stream: UnixStream,
    unread: Vec<u8>,
    /// The size of all messages so far.
    pub received: usize,
}

impl Channel {
    pub fn new(stream: std::os::unix::net::UnixStream) -> Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream: UnixStream::from_std(stream)?, unread: Vec::new(), received: 0 })
    }

    /// Waits for as long as it takes. It loses nothing if it is cancelled.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            let decoded = wire::decode(&self.unread)
                .map_err(|why| Error::failed(format_args!("the guest's agent sent {why}")))?;
            if let Some((message, size)) = decoded {
                self.unread.drain(..size);
                self.received += size;
                return Ok(message);
            }
            self.unread.reserve(READ_SIZE);
            if !matches!(self.stream.read_buf(&mut self.unread).await, Ok(1..)) {
                return Err(lost());
            }
        }
    }

    /// Receives a message that is due now.
    pub async fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let silent = |_| Error::unreachable("the guest's agent does not answer");
        tokio::time::timeout(ANSWER_TIMEOUT, self.receive()).await.map_err(silent)?
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let mut bytes = Vec::new();
        wire::encode(message, &mut bytes);
        self.write(&bytes).await
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).await.map_err(|_| lost())
    }

    pub async fn finish(&mut self) {
        _ = self.stream.shutdown().await;
    }

    /// For a protocol in which the client speaks first, so that nothing has been read ahead.
    pub fn into_stream(self) -> UnixStream {
        self.stream
    }
}

/// It starts with E2B's words, which clients look for.
fn lost() -> Error {
    Error::unreachable(
        "the sandbox was killed or reached its end of life, or was paused or rewound",
    )
}
