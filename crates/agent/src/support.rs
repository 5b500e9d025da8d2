//! Small helpers for errors and waiting.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

/// The host receives errors as text, so this displays its source too.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {source}")]
struct FailedAction {
    action: String,
    source: io::Error,
}

pub trait Context<T> {
    /// Completes the sentence "cannot ...".
    fn cannot(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let source = error.into();
            io::Error::new(source.kind(), FailedAction { action: what.to_string(), source })
        })
    }
}

/// Prints to the console. Unlike `eprintln`, it survives a console that fails.
pub fn warn(message: impl Display) {
    _ = io::stderr().write_all(format!("ramet-agent: {message}\n").as_bytes());
}

/// Asks again and again, for what the kernel does in its own time and announces to no descriptor.
pub fn wait_for<T>(timeout: Duration, mut check: impl FnMut() -> Option<T>) -> io::Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        if let Some(found) = check() {
            return Ok(found);
        }
        if Instant::now() > deadline {
            return Err(io::Error::new(io::ErrorKind::TimedOut, format!("waited {timeout:?}")));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
