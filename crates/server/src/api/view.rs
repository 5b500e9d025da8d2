//! Sandboxes and snapshots, in the form that SDKs read.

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
        // SDKs insist on this field and never show it. The metrics have the disk's size.
        "diskSizeMB": 0,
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

pub fn snapshot(snapshot: &Snapshot) -> Value {
    json!({ "snapshotID": snapshot.id(), "names": snapshot.name.as_slice() })
}
