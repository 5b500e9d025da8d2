//! Creates, describes, pauses, resumes and kills sandboxes.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::context::{Shared, Target};
use super::view;
use crate::error::{Error, Result};
use crate::extract::{Json, NothingElse, Query, header};
use crate::guest::{Guest, Purpose};
use crate::network::{Network, Update};
use crate::record::{Keep, Spec};
use crate::sampling;
use crate::sandboxes::{Described, Sandboxes, Status};

type Answer = Result<(StatusCode, Json<Value>)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// Every sandbox has a token. A client that asks for none still sends the one that it is given.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

pub async fn create(
    State(sandboxes): Shared,
    headers: HeaderMap,
    Json(asked): Json<Create>,
) -> Answer {
    let mut template = sandboxes.templates.find(&asked.template)?;
    if asked.cpu_count.is_some_and(|cpus| cpus != template.cpus) {
        return Err(Error::invalid(format_args!(
            "`cpuCount` was fixed at {} when {} booted; leave it out",
            template.cpus, template.name
        )));
    }
    template.memory = asked.memory_mib.map_or(template.memory, |mib| u64::from(mib) << 20);
    template.env.extend(asked.env_vars.unwrap_or_default());
    let network = asked.network.unwrap_or_default();
    let spec = Spec {
        policy: network.policy(asked.internet, sandboxes.network_offer())?,
        metadata: asked.metadata.unwrap_or_default(),
        pause_on_timeout: (asked.auto_pause == Some(true))
            .then_some(Keep::from_memory_field(asked.auto_pause_memory)),
        resume_on_traffic: asked.auto_resume.is_some_and(|resume| resume.enabled),
        retention: asked.paused_retention_seconds,
        created_from: template.clone(),
        template,
        network,
    };
    let idempotency_key = header(&headers, "idempotency-key").map(String::from);
    let create =
        move |sandboxes: &Sandboxes| sandboxes.create(spec, asked.timeout, idempotency_key);
    let created = sandboxes.blocking(create).await?;
    Ok((StatusCode::CREATED, Json(view::detail(&sandboxes.settings, &created))))
}

pub async fn info(target: Target) -> Result<Json<Value>> {
    let described = target.blocking(Sandboxes::describe).await?;
    Ok(Json(view::detail(&target.sandboxes.settings, &described)))
}

pub async fn kill(target: Target) -> Result<StatusCode> {
    target.blocking(Sandboxes::kill).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn connect(target: Target, Json(asked): Json<Connect>) -> Answer {
    let keep = Keep::from_memory_field(asked.memory);
    let resume = move |all: &Sandboxes, sandbox: &_| all.resume(sandbox, asked.timeout, keep);
    let code = match target.blocking(resume).await? {
        Status::Paused => StatusCode::CREATED,
        Status::Running => StatusCode::OK,
    };
    let described = Described::as_last_seen(&target.sandbox);
    Ok((code, Json(view::detail(&target.sandboxes.settings, &described))))
}

pub async fn resume(target: Target, asked: Json<Connect>) -> Answer {
    if target.blocking(Sandboxes::describe).await?.status == Status::Running {
        return Err(Error::conflict(format_args!("sandbox {} is running", target.sandbox.id)));
    }
    connect(target, asked).await
}

#[derive(Deserialize)]
pub struct Pause {
    memory: Option<bool>,
    /// A pause always needs the guest's agent to answer.
    #[serde(rename = "requireHealthyGuest")]
    _strict: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn pause(target: Target, Json(asked): Json<Pause>) -> Result<StatusCode> {
    target
        .blocking(move |sandboxes, sandbox| {
            sandboxes.pause(sandbox, Keep::from_memory_field(asked.memory))
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(target: Target, Json(asked): Json<Timeout>) -> Result<StatusCode> {
    target
        .blocking(move |sandboxes, sandbox| sandboxes.set_timeout(sandbox, asked.timeout))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<u32>,
}

pub async fn set_retention(target: Target, Json(asked): Json<Retention>) -> Result<StatusCode> {
    let seconds = asked.paused_retention_seconds;
    target.blocking(move |sandboxes, sandbox| sandboxes.set_retention(sandbox, seconds)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_network(target: Target, Json(asked): Json<Update>) -> Result<StatusCode> {
    target.blocking(|sandboxes, sandbox| sandboxes.set_network(sandbox, asked)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Window {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn usage(target: Target, Query(window): Query<Window>) -> Result<Json<Value>> {
    let now = Timestamp::now();
    let Described { record, status, .. } = target.blocking(Sandboxes::describe).await?;
    let Target { sandboxes, sandbox } = target;
    let guest = Guest { sandboxes, sandbox, purpose: Purpose::Monitoring };
    let window = window.start.unwrap_or(i64::MIN)..=window.end.unwrap_or(i64::MAX);
    let is_asked = |time: &Timestamp| window.contains(&time.as_second());
    let fresh = (status == Status::Running && is_asked(&now)).then_some(now);
    let samples = sampling::history(&guest, fresh).await?.into_iter();
    let samples = samples.filter(|(time, _)| is_asked(time));
    Ok(Json(samples.map(|(time, usage)| view::sample(&record, time, &usage)).collect()))
}
