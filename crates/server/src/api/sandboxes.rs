//! Creates, describes, pauses, resumes and kills sandboxes.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{Named, Shared, view};
use crate::extract::{Json, NothingElse, Query, header};
use crate::fleet::{Keep, Phase, Record, Spec, deadline};
use crate::network::{Network, Update};
use crate::{Error, Result, usage};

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

pub async fn create(State(fleet): Shared, headers: HeaderMap, Json(asked): Json<Create>) -> Answer {
    let mut template = fleet.templates.find(&asked.template)?;
    if asked.cpu_count.is_some_and(|cpus| cpus != template.cpus) {
        return Err(Error::invalid(format_args!(
            "`cpuCount` was fixed at {} when {} booted; leave it out",
            template.cpus, template.name
        )));
    }
    template.memory = asked.memory_mib.map_or(template.memory, |mib| u64::from(mib) << 20);
    template.env.extend(asked.env_vars.unwrap_or_default());
    let network = asked.network.unwrap_or_default();
    let offered = fleet.settings.grants.network.as_ref();
    let spec = Spec {
        policy: network.policy(asked.internet, offered, ramet_net::is_host)?,
        metadata: asked.metadata.unwrap_or_default(),
        pause_on_timeout: (asked.auto_pause == Some(true))
            .then_some(Keep::memory(asked.auto_pause_memory)),
        resume_on_traffic: asked.auto_resume.is_some_and(|resume| resume.enabled),
        retention: asked.paused_retention_seconds,
        template,
        network,
    };
    let idempotency_key = header(&headers, "idempotency-key").map(String::from);
    let record = Record { idempotency_key, ..Record::new(spec, asked.timeout)? };
    let record = fleet.call(|fleet| fleet.create(record)).await?;
    Ok((StatusCode::CREATED, Json(view::detail(&fleet, &record))))
}

pub async fn info(Named(guest): Named) -> Json<Value> {
    Json(view::detail(&guest.fleet, &guest.sandbox.record()))
}

pub async fn kill(named: Named) -> Result<StatusCode> {
    named.call(|fleet, sandbox| fleet.kill(sandbox, "it was killed")).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

pub async fn connect(named: Named, Json(asked): Json<Connect>) -> Answer {
    let keep = Keep::memory(asked.memory);
    let woke = named.call(move |fleet, sandbox| fleet.resume(sandbox, asked.timeout, keep)).await?;
    Ok((if woke { StatusCode::CREATED } else { StatusCode::OK }, info(named).await))
}

pub async fn resume(named: Named, asked: Json<Connect>) -> Answer {
    if named.0.sandbox.record().phase == Phase::Running {
        return Err(Error::conflict(format_args!("sandbox {} is running", named.0.sandbox.id)));
    }
    connect(named, asked).await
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

pub async fn pause(named: Named, Json(asked): Json<Pause>) -> Result<StatusCode> {
    named.call(move |fleet, sandbox| fleet.pause(sandbox, Keep::memory(asked.memory))).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(named: Named, Json(asked): Json<Timeout>) -> Result<StatusCode> {
    if named.0.sandbox.record().phase == Phase::Paused {
        return Err(Error::conflict("a paused sandbox has no time-out; connect to it with one"));
    }
    adjust(named, move |record| record.deadline = deadline(Some(asked.timeout))).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<u32>,
}

pub async fn set_retention(named: Named, Json(asked): Json<Retention>) -> Result<StatusCode> {
    adjust(named, move |record| record.spec.retention = asked.paused_retention_seconds).await
}

async fn adjust(
    named: Named,
    change: impl FnOnce(&mut Record) + Send + 'static,
) -> Result<StatusCode> {
    named.call(|fleet, sandbox| fleet.adjust(sandbox, change)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_network(named: Named, Json(asked): Json<Update>) -> Result<StatusCode> {
    named.call(|fleet, sandbox| fleet.set_network(sandbox, asked)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Window {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn usage(Named(guest): Named, Query(window): Query<Window>) -> Result<Json<Value>> {
    let (now, record) = (Timestamp::now(), guest.sandbox.record());
    let window = window.start.unwrap_or(i64::MIN)..=window.end.unwrap_or(i64::MAX);
    let is_asked = |time: &Timestamp| window.contains(&time.as_second());
    let fresh = Some(now).filter(|now| record.phase == Phase::Running && is_asked(now));
    let samples = usage::history(&guest, fresh).await?.into_iter();
    let samples = samples.filter(|(time, _)| is_asked(time));
    Ok(Json(samples.map(|(time, usage)| view::sample(&record, time, &usage)).collect()))
}
