//! Why a machine ended.

use serde::{Deserialize, Serialize};

/// A VM's status file stores this, so variants are only ever added, at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Stop {
    #[error("the guest powered off")]
    PowerOff,
    #[error("the guest rebooted or panicked")]
    Reset,
    #[error("{0}")]
    Failed(String),
}
