//! The API that manages sandboxes and snapshots. The caller has shown the API key.

mod lists;
mod sandboxes;
mod snapshots;
mod view;

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::{delete, get, post, put};

use crate::channel::Guest;
use crate::fleet::{Fleet, Phase, Sandbox};
use crate::{Error, Result, metrics};

type Shared = State<Arc<Fleet>>;

pub fn router(fleet: Arc<Fleet>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/metrics", get(measure))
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
        .with_state(fleet)
}

pub async fn unsupported(request: Request) -> Error {
    Error::unsupported(format_args!("{} {}", request.method(), request.uri().path()))
}

/// The sandbox that the path names.
struct Named(Guest);

impl FromRequestParts<Arc<Fleet>> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> Result<Self> {
        let id = Path::<String>::from_request_parts(parts, fleet).await.map_err(Error::invalid)?;
        Ok(Self(Guest { sandbox: fleet.get(&id)?, fleet: fleet.clone() }))
    }
}

impl Named {
    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Fleet, &Sandbox) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let sandbox = self.0.sandbox.clone();
        self.0.fleet.call(move |fleet| work(fleet, &sandbox)).await
    }
}

async fn measure(State(fleet): Shared) -> impl IntoResponse {
    let records: Vec<_> = fleet.all().iter().map(|sandbox| sandbox.record()).collect();
    let count = |phase| records.iter().filter(|record| record.phase == phase).count() as u64;
    let memory = records.iter().map(|record| record.memory_held()).sum();
    let text = fleet.metrics.render(&[
        ("sandboxes_running", "Sandboxes that run", count(Phase::Running)),
        ("sandboxes_paused", "Sandboxes that are paused", count(Phase::Paused)),
        ("sandboxes_limit", "The most sandboxes allowed", fleet.settings.max_sandboxes as u64),
        ("memory_bytes", "The RAM of running sandboxes", memory),
        ("memory_limit_bytes", "The most RAM allowed", fleet.settings.max_memory),
    ]);
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text)
}
