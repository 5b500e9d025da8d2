//! Converts between the records in memory and the frozen types that are stored.

use std::sync::Arc;

use ramet_manager::{CpuLimits, DiskLimits, Name};
use ramet_net::{Policy, Rule};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{v1, v2};
use crate::error::{Error, Result};
use crate::extract::NothingElse;
use crate::network::Network;
use crate::record::{Keep, Limits, Record, Snapshot, Spec, Template};
use crate::secret::Secret;

pub trait Stored: Sized {
    type V1: DeserializeOwned + Into<Self::V2>;
    type V2: Serialize + DeserializeOwned;

    fn id(&self) -> &str;

    fn to_v2(&self) -> Self::V2;

    /// The result's templates hold no pin yet, only the name of one.
    fn from_v2(stored: Self::V2) -> Result<Self>;
}

impl Stored for Record {
    type V1 = v1::Sandbox;
    type V2 = v2::Sandbox;

    fn id(&self) -> &str {
        &self.id
    }

    fn to_v2(&self) -> v2::Sandbox {
        let spec = &self.spec;
        let was_rewound_elsewhere = spec.created_from != spec.template;
        v2::Sandbox {
            id: self.id.clone(),
            started: self.started,
            deadline: self.deadline,
            paused_at: self.paused_at,
            token: self.token.reveal().into(),
            port_token: self.port_token.reveal().into(),
            idempotency_key: self.idempotency_key.clone(),
            created_from: was_rewound_elsewhere.then(|| store_template(&spec.created_from)),
            limits: self.limits.as_ref().map(store_limits),
            spec: v1::Spec {
                template: store_template(&spec.template),
                metadata: spec.metadata.clone(),
                network: store_network(spec.network.clone()),
                policy: spec.policy.as_ref().map(store_policy),
                pause_on_timeout: spec.pause_on_timeout.map(|keep| match keep {
                    Keep::Everything => v1::Keep::Everything,
                    Keep::Disk => v1::Keep::Disk,
                }),
                resume_on_traffic: spec.resume_on_traffic,
                retention: spec.retention,
            },
        }
    }

    fn from_v2(stored: v2::Sandbox) -> Result<Self> {
        let spec = stored.spec;
        let created_from = stored.created_from.unwrap_or_else(|| spec.template.clone());
        Ok(Self {
            id: stored.id,
            started: stored.started,
            deadline: stored.deadline,
            paused_at: stored.paused_at,
            token: load_token(&stored.token)?,
            port_token: load_token(&stored.port_token)?,
            idempotency_key: stored.idempotency_key,
            limits: stored.limits.map(load_limits).transpose()?,
            spec: Spec {
                created_from: load_template(created_from)?,
                template: load_template(spec.template)?,
                metadata: spec.metadata,
                network: load_network(spec.network),
                policy: spec.policy.map(load_policy).transpose()?,
                pause_on_timeout: spec.pause_on_timeout.map(|keep| match keep {
                    v1::Keep::Everything => Keep::Everything,
                    v1::Keep::Disk => Keep::Disk,
                }),
                resume_on_traffic: spec.resume_on_traffic,
                retention: spec.retention,
            },
        })
    }
}

impl Stored for Snapshot {
    type V1 = v1::Snapshot;
    type V2 = v1::Snapshot;

    fn id(&self) -> &str {
        Snapshot::id(self)
    }

    fn to_v2(&self) -> v1::Snapshot {
        v1::Snapshot {
            template: store_template(&self.template),
            name: self.name.clone(),
            sandbox: self.sandbox.clone(),
            created: self.created,
        }
    }

    fn from_v2(stored: v1::Snapshot) -> Result<Self> {
        let v1::Snapshot { template, name, sandbox, created } = stored;
        Ok(Self { template: load_template(template)?, name, sandbox, created })
    }
}

fn load_token(text: &str) -> Result<Secret> {
    Secret::parse(text).ok_or_else(|| Error::failed("one of its tokens is malformed"))
}

fn store_template(template: &Template) -> v1::Template {
    let Template { name, snapshot, cpus, memory, env } = template.clone();
    v1::Template { name, snapshot: snapshot.to_string(), cpus, memory, env }
}

fn load_template(stored: v1::Template) -> Result<Template> {
    let v1::Template { name, snapshot, cpus, memory, env } = stored;
    Ok(Template { name, snapshot: Arc::new(Name::try_from(snapshot)?), cpus, memory, env })
}

fn store_network(network: Network) -> v1::Network {
    v1::Network {
        allow_public_traffic: network.allow_public_traffic,
        allow_out: network.allow_out,
        deny_out: network.deny_out,
        mask_request_host: network.mask_request_host,
        expose_localhost_ports: network.expose_localhost_ports,
    }
}

fn load_network(stored: v1::Network) -> Network {
    Network {
        allow_public_traffic: stored.allow_public_traffic,
        allow_out: stored.allow_out,
        deny_out: stored.deny_out,
        mask_request_host: stored.mask_request_host,
        expose_localhost_ports: stored.expose_localhost_ports,
        _rest: NothingElse,
    }
}

fn store_policy(policy: &Policy) -> v1::Policy {
    let texts = |rules: &Vec<Rule>| rules.iter().map(Rule::to_string).collect();
    match policy {
        Policy::Public => v1::Policy::Public,
        Policy::Only(rules) => v1::Policy::Only(texts(rules)),
        Policy::Except { only, deny, unless } => v1::Policy::Except {
            only: only.as_ref().map(texts),
            deny: texts(deny),
            unless: texts(unless),
        },
    }
}

fn load_policy(stored: v1::Policy) -> Result<Policy> {
    let rules = |texts: Vec<String>| -> Result<Vec<Rule>> {
        texts.iter().map(|text| text.parse().map_err(Error::failed)).collect()
    };
    Ok(match stored {
        v1::Policy::Public => Policy::Public,
        v1::Policy::Only(texts) => Policy::Only(rules(texts)?),
        v1::Policy::Except { only, deny, unless } => Policy::Except {
            only: only.map(rules).transpose()?,
            deny: rules(deny)?,
            unless: rules(unless)?,
        },
    })
}

fn store_limits(Limits { cpu, disk }: &Limits) -> v2::Limits {
    v2::Limits {
        cpu_weight: cpu.weight,
        cpu_period_us: cpu.period_us,
        cpu_quota_us: cpu.quota_us,
        cpu_burst_us: cpu.burst_us,
        cpus: cpu.cpus.as_ref().map(ToString::to_string),
        disk_max_written_bytes: disk.max_written_bytes,
        disk_reserve_bytes: disk.reserve_bytes,
    }
}

fn load_limits(stored: v2::Limits) -> Result<Limits> {
    let cpu = CpuLimits {
        weight: stored.cpu_weight,
        period_us: stored.cpu_period_us,
        quota_us: stored.cpu_quota_us,
        burst_us: stored.cpu_burst_us,
        cpus: stored.cpus.map(|list| list.parse()).transpose()?,
    };
    let disk = DiskLimits {
        max_written_bytes: stored.disk_max_written_bytes,
        reserve_bytes: stored.disk_reserve_bytes,
    };
    Ok(Limits { cpu, disk })
}
