//! The form of the log: one JSON object a line.
//!
//! The server's own events have a field `event` that names them, and hold no key, token, command
//! or query. A field whose name ends in `.json` holds JSON text, which is written as a value.

use std::fmt;

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// An event format for `tracing_subscriber::fmt`. Other crates' events are named `log`.
#[derive(Debug)]
pub struct JsonLines;

impl<S, N> FormatEvent<S, N> for JsonLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        let mut fields = Fields::default();
        // A field that is `None` is never visited.
        for field in event.fields() {
            fields.set(&field, Value::Null);
        }
        event.record(&mut fields);
        let Fields(mut line) = fields;
        if !line.contains_key("event") {
            line.insert("event".into(), "log".into());
            line.insert("level".into(), event.metadata().level().as_str().into());
        }
        line.insert("time".into(), json!(jiff::Timestamp::now()));
        writeln!(writer, "{}", Value::Object(line))
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().trim_end_matches(".json").into(), value.into());
    }
}

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        if field.name().ends_with(".json") {
            self.set(field, serde_json::from_str::<Value>(&text).unwrap_or_default());
        } else {
            self.set(field, text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_keep_their_json_types() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = tracing_subscriber::fmt().event_format(JsonLines);
        tracing::subscriber::with_default(log.with_writer(file.reopen().unwrap()).finish(), || {
            let timings = json!({ "open": 3 });
            tracing::info!(event = "create", status = 201u16, error = None::<&str>, timings.json = %timings);
        });
        let mut line: Value = serde_json::from_reader(file).unwrap();
        assert!(line.as_object_mut().unwrap().remove("time").is_some());
        let expected =
            json!({ "event": "create", "status": 201, "error": null, "timings": { "open": 3 } });
        assert_eq!(line, expected);
    }
}
