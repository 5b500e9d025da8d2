//! What the tests of the agent and of the host share.

use std::path::Path;

use ramet_guest::Stock;
use ramet_protocol::service::Exec;

pub fn stock() -> Stock {
    Stock::obtain(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("stock"), &|_| {}).unwrap()
}

pub fn sh(script: &str) -> Exec {
    Exec { argv: ["sh", "-c", script].map(Into::into).into(), ..Exec::default() }
}
