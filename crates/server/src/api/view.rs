//! Sandboxes and snapshots, in the form that SDKs read.

use jiff::Timestamp;
use ramet_protocol::files::Usage;
use serde_json::{Value, json};

use crate::record::{Record, Snapshot};
use crate::sandboxes::{Described, Status};
use crate::settings::Settings;

/// SDKs choose their features by the version of E2B's own agent. We have those of this one.
const AGENT_VERSION: &str = "0.6.4";

/// For lists, which carry no token.
pub fn summary(Described { record, status, disk_bytes }: &Described) -> Value {
    let spec = &record.spec;
    let template = &spec.template;
    json!({
        "sandboxID": record.id,
        "templateID": template.name,
        "alias": template.name,
        "clientID": "ramet",
        "envdVersion": AGENT_VERSION,
        "state": status,
        "startedAt": record.started,
        "endAt": record.paused_at.unwrap_or(record.deadline),
        "cpuCount": template.cpus,
        "memoryMB": template.memory >> 20,
        "diskSizeMB": disk_bytes >> 20,
        "metadata": spec.metadata,
        "pausedRetentionSeconds": spec.retention,
        "expiresAt": record.expiry().filter(|_| *status == Status::Paused),
    })
}

pub fn detail(settings: &Settings, sandbox: &Described) -> Value {
    let record = &sandbox.record;
    let spec = &record.spec;
    let mut view = summary(sandbox);
    let on_timeout = if spec.pause_on_timeout.is_some() { "pause" } else { "kill" };
    view["domain"] = json!(settings.domain);
    view["envdAccessToken"] = json!(record.token.reveal());
    view["trafficAccessToken"] = json!(record.port_token.reveal());
    view["allowInternetAccess"] = json!(spec.policy.is_some());
    view["network"] = json!(spec.network);
    view["lifecycle"] = json!({ "onTimeout": on_timeout, "autoResume": spec.resume_on_traffic });
    view
}

pub fn sample(record: &Record, time: Timestamp, usage: &Usage) -> Value {
    json!({
        "timestamp": time,
        "timestampUnix": time.as_second(),
        "cpuCount": record.spec.template.cpus,
        "cpuUsedPct": f32::from(usage.cpu_percent),
        "memUsed": usage.memory_used,
        "memTotal": usage.memory_total,
        "memCache": usage.memory_cache,
        "diskUsed": usage.disk_used,
        "diskTotal": usage.disk_total,
    })
}

pub fn snapshot(snapshot: &Snapshot) -> Value {
    json!({ "snapshotID": snapshot.id(), "names": snapshot.name.as_slice() })
}
