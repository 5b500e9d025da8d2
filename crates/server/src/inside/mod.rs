//! The API inside a sandbox: its commands and its files. It ends here, and goes on to the guest
//! in the agent's own protocol. The caller has shown the sandbox's token.

mod commands;
mod connect;
mod files;
mod transfer;
mod watch;

use axum::Router;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
pub use connect::Incoming;
pub use files::usage;
use tower_http::decompression::RequestDecompressionLayer;
pub use transfer::Signed;
pub use watch::Watchers;

use crate::channel::Guest;
use crate::extract::header;
use crate::{Error, Result};

pub fn router() -> Router {
    let files = get(transfer::download).post(transfer::upload);
    Router::new()
        .route("/process.Process/List", post(commands::list))
        .route("/process.Process/SendInput", post(commands::send_input))
        .route("/process.Process/CloseStdin", post(commands::close_stdin))
        .route("/process.Process/SendSignal", post(commands::signal))
        .route("/process.Process/Update", post(commands::resize))
        .route("/filesystem.Filesystem/Stat", post(files::stat))
        .route("/filesystem.Filesystem/ListDir", post(files::list))
        .route("/filesystem.Filesystem/MakeDir", post(files::make_folder))
        .route("/filesystem.Filesystem/Move", post(files::rename))
        .route("/filesystem.Filesystem/Remove", post(files::remove))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::collect))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/process.Process/Start", post(commands::start))
        .route("/process.Process/Connect", post(commands::follow))
        .route("/process.Process/StreamInput", post(commands::stream_input))
        .route_layer(axum::middleware::from_fn(connect::speak))
        .route("/files", files.layer(RequestDecompressionLayer::new()))
        .route("/health", get(health))
        .fallback(crate::api::unsupported)
}

async fn health(Caller { guest, .. }: Caller) -> Result<StatusCode> {
    guest.fleet.call(move |fleet| fleet.check(&guest.sandbox)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The sandbox that a request is for, and the account in it.
struct Caller {
    guest: Guest,
    user: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let guest =
            parts.extensions.remove().ok_or_else(|| Error::failed("no sandbox is named"))?;
        let name = |encoded: &str| {
            let text = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
            Some(text.rsplit_once(':')?.0.to_owned())
        };
        let malformed = || Error::invalid("Authorization must be `Basic`, and name a user");
        let basic =
            header(&parts.headers, "authorization").and_then(|it| it.strip_prefix("Basic "));
        Ok(Self { guest, user: basic.map(|text| name(text).ok_or_else(malformed)).transpose()? })
    }
}
