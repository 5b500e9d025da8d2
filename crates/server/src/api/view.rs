//! Sandboxes and snapshots, in the form that SDKs read.

use jiff::Timestamp;
use ramet_protocol::files::Usage;
use serde_json::{Value, json};

use crate::fleet::{Fleet, Phase, Record, Snapshot};

/// SDKs choose their features by the version of E2B's own agent. We have those of this one.
const AGENT_VERSION: &str = "0.6.4";

/// For lists, which carry no token.
pub fn summary(record: &Record) -> Value {
    let (spec, template) = (&record.spec, &record.spec.template);
    json!({
        "sandboxID": record.id,
        "templateID": template.name,
        "alias": template.name,
        "clientID": "ramet",
        "envdVersion": AGENT_VERSION,
        "state": record.phase,
        "startedAt": record.started,
        "endAt": record.deadline,
        "cpuCount": template.cpus,
        "memoryMB": template.memory >> 20,
        "diskSizeMB": record.disk >> 20,
        "metadata": spec.metadata,
        "pausedRetentionSeconds": spec.retention,
        "expiresAt": record.due().filter(|_| record.phase == Phase::Paused),
    })
}

pub fn detail(fleet: &Fleet, record: &Record) -> Value {
    let (mut view, spec) = (summary(record), &record.spec);
    let on_timeout = if spec.pause_on_timeout.is_some() { "pause" } else { "kill" };
    view["domain"] = json!(fleet.settings.domain);
    view["envdAccessToken"] = json!(record.token);
    view["trafficAccessToken"] = json!(record.port_token);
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
