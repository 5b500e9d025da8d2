//! A command to run in a guest, and what comes of it.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::printable;

/// A command to run in a guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exec {
    pub argv: Vec<OsString>,
    pub program: Program,
    /// Added to the image's environment.
    pub env: Vec<(OsString, OsString)>,
    pub workdir: Option<OsString>,
    /// `USER[:GROUP]`, by name or number.
    pub user: Option<String>,
    pub terminal: Option<TerminalSize>,
    /// The stream ends once the command has started, and its output is dropped.
    pub detach: bool,
    pub timeout: Option<Duration>,
}

/// How [`Exec::argv`] names the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    /// Its first word, looked up in `PATH`.
    #[default]
    Argv,
    /// The image's entrypoint, followed by `argv` or, if that is empty, by the image's command.
    Entrypoint,
    /// A tool built into the agent, so that images need not bring one.
    Tool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// What a command does, in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Started { pid: u32 },
    Stdout(#[serde(with = "serde_bytes")] Vec<u8>),
    Stderr(#[serde(with = "serde_bytes")] Vec<u8>),
    Ended(Exit),
}

/// How a command ended, or why it never started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    TimedOut,
    NotFound(String),
    NotExecutable(String),
    /// Its user, folder or terminal could not be set up.
    Refused(String),
}

impl Exit {
    /// The status that Docker and `timeout` would report.
    pub fn code(&self) -> u8 {
        match self {
            Self::Code(code) => *code,
            Self::Signal(signal) => signal | 128,
            Self::TimedOut => 124,
            Self::Refused(_) => 125,
            Self::NotExecutable(_) => 126,
            Self::NotFound(_) => 127,
        }
    }

    /// What to tell the user beyond the status.
    pub fn message(&self) -> Option<String> {
        match self {
            Self::Code(_) | Self::Signal(_) => None,
            Self::TimedOut => Some("the command ran past its time-out, and was killed".into()),
            Self::NotFound(why) | Self::NotExecutable(why) | Self::Refused(why) => {
                Some(printable(why))
            }
        }
    }
}
