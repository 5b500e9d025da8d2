//! What the process that launches a host leaves in its folder for the supervisor.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::handshake::Build;
use crate::machine::Spec;

/// Paths are relative to the folder, in which the supervisor starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub spec: Spec,
    pub idle_timeout: Duration,
    pub build: Build,
}
