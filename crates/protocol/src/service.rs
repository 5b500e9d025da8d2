//! What a stream can ask of the agent. The request is the stream's first message.

use serde::{Deserialize, Serialize};

pub use crate::exec::{Event, Exec, Exit, Program, TerminalSize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Service {
    /// The rest of the stream is the command's stdin. The answers are [`Event`]s.
    /// Closing the stream kills the command.
    Exec(Box<Exec>),
    /// Signals the process group of a command. The answer is an [`Outcome`].
    Signal { pid: u32, signal: i32 },
    /// Resizes the terminal of a command. The answer is an [`Outcome`].
    Resize { pid: u32, size: TerminalSize },
    /// After an [`Outcome`], the stream is a connection to this port on the guest's loopback.
    ///
    /// A [`Framing`](crate::framing::Framing) may follow in the same message, and the agent repeats
    /// it after its outcome. A version 1 agent ignores it, and its stream is raw.
    Tcp { port: u16 },
    /// After an [`Outcome`], the stream is a socket on the stdin of this program.
    Inetd { argv: Vec<String> },
    /// Acts on the commands that outlast their streams.
    Job(crate::jobs::Job),
    /// After an [`Outcome`], the stream carries [`files`](crate::files) requests. They have root's
    /// rights, and what they make belongs to `user`, who is chosen as for a job.
    Files { user: Option<String> },
}

pub type Outcome = Result<(), String>;
