//! Watches folders, for clients that hold a stream open and for those that poll.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use ramet_protocol::files::{Change, Reply, Request};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::caller::Caller;
use super::connect::{self, Incoming, MessageStream};
use super::files::{describe, reply, unexpected_reply};
use crate::error::{Error, Result};
use crate::extract::Json;
use crate::sandbox::Watcher;
use crate::secret::random_id;

const MAX_WATCHERS: usize = 64;
/// What one poll returns at most. The rest waits in the guest for the next.
const MAX_POLL_BYTES: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatcherRequest {
    watcher_id: String,
}

impl Watcher {
    async fn open(caller: Caller, Watch { path, recursive, include_entry }: Watch) -> Result<Self> {
        let request = Request::Watch { path, recursive, entries: include_entry };
        Ok(Self { channel: caller.ask_files(request).await?.1, marks_in_flight: 0 })
    }

    /// Every change up to now.
    async fn poll(&mut self) -> Result<Vec<Value>> {
        self.channel.send(&Request::Done).await?;
        self.marks_in_flight += 1;
        let mut events = Vec::new();
        let enough = self.channel.received + MAX_POLL_BYTES;
        while self.marks_in_flight > 0 && self.channel.received < enough {
            match reply(self.channel.answer().await?)? {
                Reply::Done => self.marks_in_flight -= 1,
                change => events.push(event(change)?),
            }
        }
        Ok(events)
    }
}

impl MessageStream for Watcher {
    async fn next(&mut self) -> Result<Option<Value>> {
        Ok(Some(json!({ "filesystem": event(reply(self.channel.receive().await?)?)? })))
    }

    fn keepalive() -> Value {
        json!({ "keepalive": {} })
    }
}

fn event(reply: Reply) -> Result<Value> {
    let Reply::Change { name, what, entry } = reply else { return Err(unexpected_reply()) };
    let kind = match what {
        Change::Created => "EVENT_TYPE_CREATE",
        Change::Written => "EVENT_TYPE_WRITE",
        Change::Removed => "EVENT_TYPE_REMOVE",
        Change::Renamed => "EVENT_TYPE_RENAME",
        Change::Attributes => "EVENT_TYPE_CHMOD",
    };
    Ok(json!({ "name": name, "type": kind, "entry": entry.as_ref().map(describe) }))
}

pub async fn stream(caller: Caller, body: Body) -> Result<Response> {
    let watcher = Watcher::open(caller, Incoming::only(body).await?).await?;
    Ok(connect::respond(&json!({ "start": {} }), watcher))
}

pub async fn create(caller: Caller, Json(watch): Json<Watch>) -> Result<Json<Value>> {
    let sandbox = caller.guest.sandbox.clone();
    let id = random_id();
    let watcher = Watcher::open(caller, watch).await?;
    let mut watchers = sandbox.watchers.lock().await;
    if watchers.len() >= MAX_WATCHERS {
        return Err(Error::limit_reached(format_args!(
            "a sandbox may have {MAX_WATCHERS} watchers; stop one"
        )));
    }
    watchers.insert(id.clone(), Arc::new(Mutex::new(watcher)));
    Ok(Json(json!({ "watcherId": id })))
}

pub async fn collect(caller: Caller, Json(request): Json<WatcherRequest>) -> Result<Json<Value>> {
    let watchers = &caller.guest.sandbox.watchers;
    let watcher = watchers.lock().await.get(&request.watcher_id).cloned().ok_or_else(unknown)?;
    let events = watcher.lock().await.poll().await;
    if events.is_err() {
        watchers.lock().await.remove(&request.watcher_id);
    }
    Ok(Json(json!({ "events": events? })))
}

pub async fn remove(caller: Caller, Json(request): Json<WatcherRequest>) -> Result<Json<Value>> {
    caller.guest.sandbox.watchers.lock().await.remove(&request.watcher_id).ok_or_else(unknown)?;
    Ok(Json(json!({})))
}

fn unknown() -> Error {
    Error::not_found("there is no such watcher; it ends with a pause, a rewind or the server")
}
