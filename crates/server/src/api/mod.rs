//! The API that manages sandboxes and snapshots. The caller has shown the API key.

mod context;
mod lists;
mod sandboxes;
mod snapshots;
mod view;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::{delete, get, post, put};
use context::Shared;

use crate::error::Result;
use crate::extract::unsupported;
use crate::metrics;
use crate::sandboxes::{Sandboxes, Status};

pub fn router(state: Arc<Sandboxes>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/metrics", get(render_metrics))
        .route("/sandboxes", get(lists::running).post(sandboxes::create))
        .route("/v2/sandboxes", get(lists::sandboxes).post(sandboxes::create))
        .route("/sandboxes/{id}", get(sandboxes::info).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/resume", post(sandboxes::resume))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/metrics", get(sandboxes::usage))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/sandboxes/{id}/rewind", post(snapshots::rewind))
        .route("/snapshots", get(lists::snapshots))
        .route("/templates/{name}", delete(snapshots::delete))
        .route("/templates/aliases/{name}", get(snapshots::find))
        .fallback(unsupported)
        .method_not_allowed_fallback(unsupported)
        .with_state(state)
}

async fn render_metrics(State(sandboxes): Shared) -> Result<impl IntoResponse> {
    let all = sandboxes.blocking(Sandboxes::describe_all).await?;
    let count = |status| all.iter().filter(|sandbox| sandbox.status == status).count() as u64;
    let settings = &sandboxes.settings;
    let text = sandboxes.metrics.render(&[
        ("sandboxes_running", "Sandboxes that run", count(Status::Running)),
        ("sandboxes_paused", "Sandboxes that are paused", count(Status::Paused)),
        ("sandboxes_limit", "The most sandboxes allowed", settings.max_sandboxes as u64),
        ("memory_bytes", "The RAM of running sandboxes", sandboxes.claimed_memory()),
        ("memory_limit_bytes", "The most RAM allowed", settings.max_memory),
    ]);
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}
