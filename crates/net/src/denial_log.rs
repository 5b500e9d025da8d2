//! Tells the user what a guest was denied, at a rate and up to a size that the guest cannot raise.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 20;
const MAX_BYTES: usize = 1 << 20;

pub(crate) struct DenialLog {
    output: Box<dyn Write>,
    bytes_written: usize,
    window_start: Instant,
    lines_in_window: u32,
}

impl DenialLog {
    pub fn new(output: Box<dyn Write>) -> Self {
        Self { output, bytes_written: 0, window_start: Instant::now(), lines_in_window: 0 }
    }

    pub fn record(&mut self, what: impl Display, why: impl Display) {
        if self.window_start.elapsed() >= WINDOW {
            self.window_start = Instant::now();
            self.lines_in_window = 0;
        }
        if self.lines_in_window > LINES_PER_WINDOW || self.bytes_written > MAX_BYTES {
            return;
        }
        self.lines_in_window += 1;
        let mut line = if self.lines_in_window > LINES_PER_WINDOW {
            "network: too many denials; some are not logged\n".to_owned()
        } else {
            format!("network: denied {what}: {why}\n")
        };
        self.bytes_written += line.len();
        if self.bytes_written > MAX_BYTES {
            "network: the log is full; no more denials are logged\n".clone_into(&mut line);
        }
        // A full disk must not take the network down.
        _ = self.output.write_all(line.as_bytes());
    }
}
