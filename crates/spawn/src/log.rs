//! The log of a VMM or a helper, which is its stderr.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{ParseError, Targets};
use tracing_subscriber::layer::SubscriberExt;

/// A guest can cause events at will. Past this size they are dropped, and only a panic gets through.
pub const MAX_BYTES: u64 = 256 << 10;

/// Reads a filter such as `debug` or `ramet_vmm=trace,warn`. The default is `warn`.
pub fn parse_filter(filter: Option<&str>) -> Result<Targets, ParseError> {
    match filter {
        Some(filter) => filter.trim().parse(),
        None => Ok(Targets::new().with_default(LevelFilter::WARN)),
    }
}

pub(crate) fn to_stderr(filter: Option<&str>) {
    let lines = tracing_subscriber::fmt::layer().with_writer(|| BoundedStderr);
    let subscriber = tracing_subscriber::registry().with(lines);
    _ = tracing::subscriber::set_global_default(
        subscriber.with(parse_filter(filter).unwrap_or_default()),
    );
}

struct BoundedStderr;

impl Write for BoundedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if rustix::fs::fstat(io::stderr())?.st_size.cast_unsigned() < MAX_BYTES {
            // A full disk costs the log, and nothing more.
            _ = io::stderr().write_all(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
