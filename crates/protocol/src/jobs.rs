//! Jobs: commands that the agent holds, so that they outlast streams, captures and restores.

use serde::{Deserialize, Serialize};

use crate::exec::Exec;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Starts a command and follows it. Unless it or the image names a user, it runs as `user`
    /// where the guest has one. It starts in the image's folder, or else in its user's home.
    Start {
        exec: Box<Exec>,
        /// Without this, its input is empty.
        stdin: bool,
        /// What [`Job::List`] will say of it.
        label: String,
    },
    /// The answers are [`Event`](crate::service::Event)s, from now on. Output that no stream
    /// follows is dropped.
    Follow { pid: u32 },
    /// The rest of the stream goes to the job's input, which `end` then closes. The answer is [`Fed`].
    Feed { pid: u32, end: bool },
    /// The answer is the process id and the label of each job.
    List,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fed {
    Taken,
    NoSuchJob,
    InputClosed,
}
