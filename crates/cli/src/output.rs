//! Results on stdout. Errors and warnings on stderr.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;

/// As in Docker, this status is Ramet's own failure, and never a command's.
pub const FAILURE: u8 = 125;

/// Prints the help, the version or what is wrong with the arguments, and returns the exit code.
pub fn usage(usage: &clap::Error) -> u8 {
    _ = usage.print();
    if usage.use_stderr() { FAILURE } else { 0 }
}

pub fn note(message: impl Display) {
    _ = writeln!(io::stderr(), "ramet: {message}");
}

pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

#[cfg(target_os = "linux")]
pub fn json(value: &impl serde::Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// The cells of `header` and of each row are separated by tabs.
pub fn table(header: &str, rows: impl IntoIterator<Item = String>) -> Result<()> {
    let mut table = tabwriter::TabWriter::new(io::stdout());
    [header.into()].into_iter().chain(rows).try_for_each(|row| writeln!(table, "{row}"))?;
    Ok(table.flush()?)
}

pub fn size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes).display().iec()
}

#[cfg(target_os = "linux")]
pub fn micros(micros: u64) -> String {
    format!("{:.1?}", std::time::Duration::from_micros(micros))
}
