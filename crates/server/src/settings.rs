//! What the operator allows.

use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use ramet_manager::Grants;

use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    /// A sandbox's port is `PORT-ID.domain`. The default is `localhost` and the listener's port.
    pub domain: Option<String>,
    /// What clients may start, besides `builtin` and their own snapshots.
    pub templates: Vec<ListedTemplate>,
    /// What each sandbox gets. A client may narrow the network, and never widen it. A disk limit
    /// that is left out follows from the free space at start-up. No sandbox or snapshot is made
    /// while less than the disk's reserve is free.
    pub grants: Grants,
    /// Paused ones count too.
    pub max_sandboxes: usize,
    pub max_snapshots: usize,
    /// The RAM of all running sandboxes together, in bytes.
    pub max_memory: u64,
    /// The most that one request may write into a sandbox, in bytes.
    pub max_upload: u64,
    pub max_connections: u32,
    /// How long a client may leave a connection idle, a request unfinished or an answer unread.
    pub client_timeout: Duration,
    pub names: SettingNames,
}

/// What the operator knows each setting as. A refusal names the one that would allow the request.
#[derive(Clone, Copy, Debug, Default)]
pub struct SettingNames {
    pub listen: &'static str,
    pub templates: &'static str,
    /// Grants the whole internet.
    pub internet: &'static str,
    /// Grants a list of destinations.
    pub allow_list: &'static str,
    pub ports: &'static str,
    pub disk_reserve: &'static str,
    pub max_sandboxes: &'static str,
    pub max_snapshots: &'static str,
    pub max_memory: &'static str,
    pub max_upload: &'static str,
    pub max_connections: &'static str,
    pub client_timeout: &'static str,
}

/// `[NAME=]SOURCE`: a snapshot or an image, and what clients call it.
#[derive(Clone, Debug)]
pub struct ListedTemplate {
    pub(crate) name: String,
    pub(crate) source: String,
}

impl FromStr for ListedTemplate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, source) = text.split_once('=').unwrap_or((text, text));
        if name.is_empty() || source.is_empty() {
            return Err(Error::invalid("write a snapshot or an image, or NAME=SNAPSHOT|IMAGE"));
        }
        Ok(Self { name: name.into(), source: source.into() })
    }
}
