//! Describes, lists, makes, moves and removes files, through the agent's `files` tool.

use std::path::Path;

use axum::http::StatusCode;
use jiff::Timestamp;
use ramet_protocol::files::{Answer, Cause, Entry, Reply, Request, Usage};
use ramet_protocol::printable;
use ramet_protocol::service::Service;
use serde::Deserialize;
use serde_json::{Value, json};

use super::caller::Caller;
use crate::channel::Channel;
use crate::error::{Error, Result};
use crate::extract::Json;
use crate::guest::Guest;

impl Caller {
    pub(super) async fn files(self) -> Result<Channel> {
        self.guest.ask(Service::Files { user: self.user }, Error::invalid).await
    }

    /// Returns the first reply, and the channel that has any others.
    pub(super) async fn ask_files(self, request: Request) -> Result<(Reply, Channel)> {
        let mut channel = self.files().await?;
        channel.send(&request).await?;
        Ok((reply(channel.answer().await?)?, channel))
    }

    async fn entry(self, request: Request) -> Result<Json<Value>> {
        match self.ask_files(request).await?.0 {
            Reply::Entry(entry) => Ok(Json(json!({ "entry": describe(&entry) }))),
            _ => Err(unexpected_reply()),
        }
    }
}

pub fn reply(answer: Answer) -> Result<Reply> {
    answer.map_err(|failure| {
        let status = match failure.cause {
            Cause::NotFound => StatusCode::NOT_FOUND,
            Cause::Exists => StatusCode::CONFLICT,
            Cause::Invalid => StatusCode::BAD_REQUEST,
            Cause::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
            Cause::Other => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Error::new(status, printable(&failure.message))
    })
}

pub fn unexpected_reply() -> Error {
    Error::failed("the guest's agent answered another question")
}

pub fn describe(entry: &Entry) -> Value {
    let (kind, letter) = match entry.is_folder {
        Some(true) => ("FILE_TYPE_DIRECTORY", 'd'),
        Some(false) => ("FILE_TYPE_FILE", '-'),
        None => ("FILE_TYPE_SYMLINK", 'L'),
    };
    let allowed = |(bit, letter): (usize, char)| {
        if entry.mode & (0o400_u32 >> bit) == 0 { '-' } else { letter }
    };
    let permissions: String = "rwxrwxrwx".char_indices().map(allowed).collect();
    json!({
        "name": Path::new(&entry.path).file_name().map_or("/".into(), |name| name.to_string_lossy()),
        "path": entry.path,
        "type": kind,
        "size": entry.size.to_string(),
        "mode": entry.mode,
        "permissions": format!("{}{permissions}", if entry.link.is_some() { 'L' } else { letter }),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": Timestamp::new(entry.modified.0, entry.modified.1).ok(),
        "symlinkTarget": entry.link,
        "isSymlink": entry.link.is_some(),
        "metadata": entry.metadata,
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn stat(
    caller: Caller,
    Json(PathRequest { path, .. }): Json<PathRequest>,
) -> Result<Json<Value>> {
    caller.entry(Request::Stat { path }).await
}

pub async fn make_folder(
    caller: Caller,
    Json(PathRequest { path, .. }): Json<PathRequest>,
) -> Result<Json<Value>> {
    caller.entry(Request::MakeFolder { path }).await
}

pub async fn rename(caller: Caller, Json(asked): Json<Move>) -> Result<Json<Value>> {
    caller.entry(Request::Move { from: asked.source, to: asked.destination }).await
}

pub async fn remove(
    caller: Caller,
    Json(PathRequest { path, .. }): Json<PathRequest>,
) -> Result<Json<Value>> {
    if path.is_empty() {
        return Err(Error::invalid("name the path to remove"));
    }
    caller.ask_files(Request::Remove { path }).await.map(|_| Json(json!({})))
}

pub async fn list(
    caller: Caller,
    Json(PathRequest { path, depth }): Json<PathRequest>,
) -> Result<Json<Value>> {
    match caller.ask_files(Request::List { path, depth }).await?.0 {
        Reply::Entries(all) => {
            Ok(Json(json!({ "entries": Value::from_iter(all.iter().map(describe)) })))
        }
        _ => Err(unexpected_reply()),
    }
}

pub async fn usage(guest: &Guest) -> Result<Usage> {
    match (Caller { guest: guest.clone(), user: None }).ask_files(Request::Usage).await?.0 {
        Reply::Usage(usage) => Ok(usage),
        _ => Err(unexpected_reply()),
    }
}
