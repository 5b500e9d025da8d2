//! What the agent's `files` tool is asked, and what it answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A relative path starts in the folder where the user's jobs do, and `~` is the user's home.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Reply::Entry`].
    Stat {
        path: String,
    },
    /// Answered with [`Reply::Entries`].
    List {
        path: String,
        depth: u32,
    },
    /// Makes its parents too. Answered with [`Reply::Entry`].
    MakeFolder {
        path: String,
    },
    /// Answered with [`Reply::Entry`].
    Move {
        from: String,
        to: String,
    },
    /// Removes all that is under it too. Answered with [`Reply::Done`].
    Remove {
        path: String,
    },
    /// Answered with [`Reply::Data`]s, then [`Reply::Done`].
    Read {
        path: String,
    },
    /// Followed by [`Request::Data`]s and [`Request::Done`]. Answered with [`Reply::Entry`].
    /// Since version 2, the file stays as it was unless [`Request::Done`] arrives.
    Write {
        path: String,
        metadata: BTreeMap<String, String>,
    },
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    Done,
    /// Answered with [`Reply::Done`], and then with [`Reply::Change`]s for as long as the stream
    /// lasts. Each [`Request::Done`] is echoed, after every change that came before it.
    Watch {
        path: String,
        recursive: bool,
        entries: bool,
    },
    /// Answered with [`Reply::Usage`].
    Usage,
}

/// After a failure the tool ends.
pub type Answer = Result<Reply, Failure>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Entry(Entry),
    Entries(Vec<Entry>),
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// `name` is relative to the watched folder.
    Change {
        name: String,
        what: Change,
        entry: Option<Entry>,
    },
    Usage(Usage),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    NotFound,
    Exists,
    Invalid,
    NoSpace,
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// For a link, that of what it leads to, if it leads anywhere.
    pub is_folder: Option<bool>,
    pub link: Option<String>,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    /// Seconds and nanoseconds since the Unix epoch.
    pub modified: (i64, i32),
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Created,
    Written,
    Removed,
    Renamed,
    Attributes,
}

/// What the guest says that it uses. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_percent: u8,
    pub memory_total: u64,
    pub memory_used: u64,
    pub memory_cache: u64,
    pub disk_total: u64,
    pub disk_used: u64,
}
