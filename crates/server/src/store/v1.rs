//! Version 1 of the stored records. These types are frozen: a change needs a new version.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub phase: Phase,
    pub started: Timestamp,
    /// When it times out or, if it is paused, when it was paused.
    pub deadline: Timestamp,
    pub token: String,
    pub port_token: String,
    pub idempotency_key: Option<String>,
    pub spec: Spec,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Creating,
    Running,
    Paused,
    Gone,
}

#[derive(Serialize, Deserialize)]
pub struct Spec {
    pub template: Template,
    pub metadata: BTreeMap<String, String>,
    pub network: Network,
    pub policy: Option<Policy>,
    pub pause_on_timeout: Option<Keep>,
    pub resume_on_traffic: bool,
    pub retention: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub name: String,
    pub snapshot: String,
    pub cpus: u8,
    pub memory: u64,
    pub env: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub allow_public_traffic: bool,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub mask_request_host: Option<String>,
    pub expose_localhost_ports: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    Public,
    Only(Vec<String>),
    Except { only: Option<Vec<String>>, deny: Vec<String>, unless: Vec<String> },
}

#[derive(Serialize, Deserialize)]
pub enum Keep {
    Everything,
    Disk,
}

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub template: Template,
    pub name: Option<String>,
    pub sandbox: String,
    pub created: Timestamp,
}
