//! Just enough HTTP for the peers' control sockets, with nothing between a reply and the next call.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub struct Api(UnixStream);

/// A socket path in `folder` that no earlier call has returned.
pub fn socket_path(folder: &Path) -> PathBuf {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    folder.join(format!("{}.sock", NEXT.fetch_add(1, Ordering::Relaxed)))
}

impl Api {
    pub fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket);
        Ok(Self(stream.with_context(|| format!("cannot connect to {}", socket.display()))?))
    }

    /// Makes a request, such as `PUT /actions`, that must be answered with 204 No Content.
    pub fn call(&mut self, request: &str, body: &Value) -> Result<()> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let message = format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.0.write_all(message.as_bytes())?;
        let mut reply = [0; 4096];
        let mut length = 0;
        loop {
            let count = self.0.read(&mut reply[length..])?;
            ensure!(count > 0, "{request}: no reply");
            length += count;
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut response = httparse::Response::new(&mut headers);
            if response.parse(&reply[..length])?.is_complete() {
                let text = String::from_utf8_lossy(&reply[..length]);
                ensure!(response.code == Some(204), "{request}: {text}");
                return Ok(());
            }
        }
    }
}
