//! Logging. A VMM's or a helper's log is its stderr.

use std::io::{self, Write};
use std::sync::LazyLock;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::SetGlobalDefaultError;
use tracing::{Event, Metadata, Subscriber, span};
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

/// Sends this process's events that pass `filter` to the subscriber that `build` makes.
pub fn start<S: Subscriber + Send + Sync>(
    filter: Targets,
    build: impl FnOnce() -> S + Send + 'static,
) -> Result<(), SetGlobalDefaultError> {
    tracing::subscriber::set_global_default(BuiltOnFirstEvent(LazyLock::new(build)).with(filter))
}

pub(crate) fn to_stderr(filter: Option<&str>) {
    let build = || {
        let lines = tracing_subscriber::fmt::layer().with_writer(|| BoundedStderr);
        tracing_subscriber::registry().with(lines)
    };
    _ = start(parse_filter(filter).unwrap_or_default(), build);
}

/// A subscriber takes over a dozen pages to build, and most processes never log. Ramet has no spans.
struct BuiltOnFirstEvent<S, F>(LazyLock<S, F>);

impl<S: Subscriber, F: FnOnce() -> S + 'static> Subscriber for BuiltOnFirstEvent<S, F> {
    fn event(&self, event: &Event) {
        self.0.event(event);
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event()
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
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
