//! The log: one JSON object a line, on stderr. It holds no key, token, command or query.

use std::io::Write;

use serde_json::{Value, json};

pub fn event(name: &str, mut fields: Value) {
    fields["time"] = json!(jiff::Timestamp::now());
    fields["event"] = name.into();
    _ = std::io::stderr().write_all(format!("{fields}\n").as_bytes());
}
