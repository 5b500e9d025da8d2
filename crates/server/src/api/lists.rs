//! Lists of sandboxes and snapshots, filtered and in pages.

use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde::de::value::Error as ValueError;
use serde_json::Value;

use super::context::Shared;
use super::view;
use crate::error::{Error, Result};
use crate::extract::{Json, Query};
use crate::sandboxes::{Described, Sandboxes, Status};
use crate::templates::answers_to;

const DEFAULT_PAGE_SIZE: usize = 100;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    #[serde(default)]
    order: Order,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxFilter {
    metadata: Option<String>,
    state: Option<String>,
    started_after: Option<Timestamp>,
    template: Option<String>,
}

#[derive(Deserialize)]
pub struct SnapshotFilter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

pub async fn sandboxes(
    State(sandboxes): Shared,
    Query(filter): Query<SandboxFilter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let states = filter.state.as_deref().unwrap_or("running,paused").split(',');
    let states = states.map(|state| Status::deserialize(state.into_deserializer()));
    let states: Vec<_> = states
        .collect::<std::result::Result<_, ValueError>>()
        .map_err(|_| Error::invalid("`state` must be running, paused or both"))?;
    // SDKs quote each key and value, and then quote them again as a query.
    let pairs: Vec<(String, String)> =
        serde_urlencoded::from_str(filter.metadata.as_deref().unwrap_or_default())
            .map_err(Error::invalid)?;
    let unquote = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let template =
        filter.template.map(|name| sandboxes.templates.find(&name).map_or(name, |it| it.name));
    let wanted = |Described { record, status, .. }: &Described| {
        let has = |(key, value): &(String, String)| {
            record.spec.metadata.get(&unquote(key)) == Some(&unquote(value))
        };
        states.contains(status)
            && pairs.iter().all(has)
            && filter.started_after.is_none_or(|after| record.started >= after)
            && template.as_ref().is_none_or(|name| *name == record.spec.template.name)
    };
    let row = |sandbox: Described| {
        (cursor(sandbox.record.started, &sandbox.record.id), view::summary(&sandbox))
    };
    let all = sandboxes.blocking(Sandboxes::describe_all).await?;
    Ok(paging.page_of(all.into_iter().filter(wanted).map(row)))
}

/// The older path has no pages, and no paused sandboxes.
pub async fn running(state: Shared, Query(filter): Query<SandboxFilter>) -> Result<Response> {
    let paging = Paging { order: Order::Desc, limit: Some(usize::MAX), next_token: None };
    sandboxes(
        state,
        Query(SandboxFilter { state: Some("running".into()), ..filter }),
        Query(paging),
    )
    .await
}

pub async fn snapshots(
    State(sandboxes): Shared,
    Query(filter): Query<SnapshotFilter>,
    Query(paging): Query<Paging>,
) -> Response {
    let rows = sandboxes.templates.snapshots().into_iter().filter(|snapshot| {
        filter.sandbox.as_ref().is_none_or(|id| *id == snapshot.sandbox)
            && filter.name.as_ref().is_none_or(|name| answers_to(snapshot, name))
    });
    paging.page_of(rows.map(|one| (cursor(one.created, one.id()), view::snapshot(&one))))
}

/// Sorts by age. Unlike an offset, it stays right as rows come and go between pages.
fn cursor(created: Timestamp, id: &str) -> String {
    format!("{:020}-{id}", created.as_nanosecond())
}

impl Paging {
    fn page_of(&self, rows: impl Iterator<Item = (String, Value)>) -> Response {
        let order = |a: &str, b: &str| if self.order == Order::Asc { a.cmp(b) } else { b.cmp(a) };
        let is_ahead = |key: &str| self.next_token.as_ref().is_none_or(|at| order(key, at).is_ge());
        let mut rows: Vec<_> = rows.filter(|(key, _)| is_ahead(key)).collect();
        rows.sort_unstable_by(|a, b| order(&a.0, &b.0));
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_SIZE).max(1);
        let next = rows.get(limit).map(|(key, _)| ("x-next-token", key.clone()));
        let page: Vec<_> = rows.into_iter().take(limit).map(|(_, row)| row).collect();
        (AppendHeaders(next), Json(page)).into_response()
    }
}
