//! Copies of a sandbox, and going back to one: snapshots, forks and rewinds.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::context::{Shared, Target};
use super::view;
use crate::error::{Error, Result};
use crate::extract::{Json, NothingElse};

#[derive(Deserialize)]
pub struct Save {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn create(target: Target, Json(asked): Json<Save>) -> Result<(StatusCode, Json<Value>)> {
    if asked.memory == Some(false) {
        return Err(Error::unsupported("a snapshot with `memory: false`; take a full one"));
    }
    let snapshot =
        target.blocking(|sandboxes, sandbox| sandboxes.snapshot(sandbox, asked.name)).await?;
    Ok((StatusCode::CREATED, Json(view::snapshot(&snapshot))))
}

pub async fn delete(State(sandboxes): Shared, Path(name): Path<String>) -> Result<StatusCode> {
    sandboxes
        .blocking(move |sandboxes| sandboxes.templates.delete(&name))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub async fn find(State(sandboxes): Shared, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(json!({ "templateID": sandboxes.templates.find(&name)?.name, "public": false })))
}

#[derive(Deserialize)]
pub struct Fork {
    timeout: Option<u32>,
    count: Option<u8>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn fork(target: Target, Json(asked): Json<Fork>) -> Result<(StatusCode, Json<Value>)> {
    let count = asked.count.unwrap_or(1);
    let forks = target
        .blocking(move |sandboxes, sandbox| sandboxes.fork(sandbox, count, asked.timeout))
        .await?;
    let settings = &target.sandboxes.settings;
    let forks = forks.iter().map(|fork| json!({ "sandbox": view::detail(settings, fork) }));
    Ok((StatusCode::CREATED, Json(forks.collect())))
}

#[derive(Deserialize)]
pub struct Rewind {
    #[serde(rename = "templateID")]
    template: Option<String>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn rewind(target: Target, Json(asked): Json<Rewind>) -> Result<Json<Value>> {
    let to = asked.template.map(|name| target.sandboxes.templates.find(&name)).transpose()?;
    let vm = target.blocking(|sandboxes, sandbox| sandboxes.rewind(sandbox, to)).await?;
    let in_place = vm.restore.is_some_and(|restore| restore.rewound);
    Ok(Json(json!({ "inPlace": in_place, "timingsUs": vm.timings_us })))
}
