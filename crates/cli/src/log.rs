//! This command's own log, on stderr. By default it has only warnings.

use std::fmt;

use anyhow::Result;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::{LookupSpan, Registry};

/// `filter` is written as for `RAMET_LOG`.
pub fn start(
    format: impl FormatEvent<Registry, DefaultFields> + Send + Sync + 'static,
    filter: Option<&str>,
) -> Result<()> {
    let build = || {
        let lines =
            tracing_subscriber::fmt::layer().event_format(format).with_writer(std::io::stderr);
        tracing_subscriber::registry().with(lines.log_internal_errors(false))
    };
    Ok(ramet_spawn::log::start(ramet_spawn::log::parse_filter(filter)?, build)?)
}

/// A warning reads like any other note of the command's. Anything finer says where it is from.
pub struct Note;

impl<S, N> FormatEvent<S, N> for Note
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut to: Writer,
        event: &Event,
    ) -> fmt::Result {
        write!(to, "ramet: ")?;
        if *event.metadata().level() > Level::WARN {
            write!(to, "[{}] ", event.metadata().target())?;
        }
        context.format_fields(to.by_ref(), event)?;
        writeln!(to)
    }
}
