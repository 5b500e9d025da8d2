//! The messages that start, flush, freeze and thaw a guest. They belong to no stream.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Control {
    /// The host's first word after a boot or a restore. It starts a new epoch: streams from before
    /// the capture are gone, and their commands are killed.
    Wake(Box<Wake>),
    /// The agent's protocol version once workloads may run, or why they may not.
    Awake(Result<u32, String>),
    /// Asks the agent to freeze workloads. The host's streams are then silent until `Thaw` or `Wake`.
    Freeze,
    /// On success the agent too sends nothing unasked, so a capture finds the channel empty.
    Frozen(Result<(), String>),
    Thaw,
    /// Asks the agent to end workloads, flush the disk and power off.
    Shutdown,
    /// Asks the agent to write all file systems to disk. Workloads and streams stay as they are,
    /// running or frozen. Since version 2: an older agent that receives it powers off.
    Flush,
    /// Questions are answered in order, so a flush that another `Flush` or a `Freeze` overtakes is
    /// answered at once, with an error. One that a `Wake` overtakes is not answered.
    Flushed(Result<(), String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wake {
    pub entropy: [u8; 32],
    /// The time since the Unix epoch. A guest that is booting reads the hypervisor's clock instead.
    pub clock: Option<Duration>,
    /// Absent when a hibernated VM comes back as itself.
    pub identity: Option<Identity>,
    /// Given at boot. Clones remember them.
    pub defaults: Option<Defaults>,
    /// Guest-physical ranges that were just plugged in, and must be online before workloads run.
    pub added_memory: Vec<std::ops::Range<u64>>,
    /// Whether the NIC leads anywhere.
    pub network: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    pub machine_id: [u8; 16],
    pub boot_id: [u8; 16],
}

/// What an image says about the commands that run in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    /// `KEY=VALUE` entries.
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}
