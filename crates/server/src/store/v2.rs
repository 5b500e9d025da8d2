//! Version 2 of the stored records, where it differs from version 1. These types are frozen: a
//! change needs a new version.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::v1;

#[derive(Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub started: Timestamp,
    pub deadline: Timestamp,
    pub paused_at: Option<Timestamp>,
    pub token: String,
    pub port_token: String,
    pub idempotency_key: Option<String>,
    pub spec: v1::Spec,
    /// Present if that is not `spec.template`.
    pub created_from: Option<v1::Template>,
    pub limits: Option<Limits>,
}

#[derive(Serialize, Deserialize)]
pub struct Limits {
    pub cpu_weight: Option<u64>,
    pub cpu_period_us: Option<u64>,
    pub cpu_quota_us: Option<u64>,
    pub cpu_burst_us: Option<u64>,
    pub cpus: Option<String>,
    pub disk_max_written_bytes: Option<u64>,
    pub disk_reserve_bytes: Option<u64>,
}

impl From<v1::Sandbox> for Sandbox {
    fn from(old: v1::Sandbox) -> Self {
        Self {
            id: old.id,
            started: old.started,
            deadline: old.deadline,
            paused_at: (old.phase == v1::Phase::Paused).then_some(old.deadline),
            token: old.token,
            port_token: old.port_token,
            idempotency_key: old.idempotency_key,
            spec: old.spec,
            created_from: None,
            limits: None,
        }
    }
}
