//! Copies of a sandbox, and going back to one: snapshots, forks and rewinds.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Named, Shared, view};
use crate::extract::{Json, NothingElse};
use crate::{Error, Result};

#[derive(Deserialize)]
pub struct Save {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn create(named: Named, Json(asked): Json<Save>) -> Result<(StatusCode, Json<Value>)> {
    if asked.memory == Some(false) {
        return Err(Error::unsupported("a snapshot with `memory: false`; take a full one"));
    }
    let snapshot = named.call(|fleet, sandbox| fleet.snapshot(sandbox, asked.name)).await?;
    Ok((StatusCode::CREATED, Json(view::snapshot(&snapshot))))
}

pub async fn delete(State(fleet): Shared, Path(name): Path<String>) -> Result<StatusCode> {
    fleet.call(move |fleet| fleet.templates.delete(&name)).await.map(|()| StatusCode::NO_CONTENT)
}

pub async fn find(State(fleet): Shared, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(json!({ "templateID": fleet.templates.find(&name)?.name, "public": false })))
}

#[derive(Deserialize)]
pub struct Fork {
    timeout: Option<u32>,
    count: Option<u8>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn fork(named: Named, Json(asked): Json<Fork>) -> Result<(StatusCode, Json<Value>)> {
    let count = asked.count.unwrap_or(1);
    let forks = named.call(move |fleet, sandbox| fleet.fork(sandbox, count, asked.timeout)).await?;
    let forks = forks.iter().map(|fork| json!({ "sandbox": view::detail(&named.0.fleet, fork) }));
    Ok((StatusCode::CREATED, Json(forks.collect())))
}

#[derive(Deserialize)]
pub struct Rewind {
    #[serde(rename = "templateID")]
    template: Option<String>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn rewind(named: Named, Json(asked): Json<Rewind>) -> Result<Json<Value>> {
    let to = asked.template.map(|name| named.0.fleet.templates.find(&name)).transpose()?;
    let vm = named.call(|fleet, sandbox| fleet.rewind(sandbox, to)).await?;
    let in_place = vm.restore.is_some_and(|restore| restore.rewound);
    Ok(Json(json!({ "inPlace": in_place, "timingsUs": vm.timings_us })))
}
