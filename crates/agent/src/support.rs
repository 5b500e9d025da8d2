//! Small helpers for errors and waiting.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

pub trait Context<T> {
    /// Completes the sentence "cannot ...".
    fn cannot(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {what}: {error}"))
        })
    }
}

/// Prints to the console. Unlike `eprintln`, it survives a console that fails.
pub fn warn(message: impl Display) {
    _ = io::stderr().write_all(format!("ramet-agent: {message}\n").as_bytes());
}

/// Asks again and again, for what the kernel does in its own time and announces to no descriptor.
pub fn wait_for<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> io::Result<T> {
    let deadline = Instant::now() + limit;
    loop {
        if let Some(found) = look() {
            return Ok(found);
        }
        if Instant::now() > deadline {
            return Err(io::Error::new(io::ErrorKind::TimedOut, format!("waited {limit:?}")));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
