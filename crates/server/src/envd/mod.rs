//! Each sandbox's own API: its commands and its files. At E2B, a daemon named envd serves this from
//! inside the guest. Here it ends on the host, and goes on in the agent's own protocol. The caller
//! has shown the sandbox's token.

mod caller;
mod commands;
mod connect;
mod files;
mod transfer;
mod watch;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};
use caller::Caller;
#[cfg(feature = "fuzzing")]
pub use connect::Incoming;
pub use files::usage;
use tower_http::decompression::RequestDecompressionLayer;
pub use transfer::Signed;

use crate::error::Result;
use crate::extract::unsupported;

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
        .route_layer(axum::middleware::from_fn(connect::middleware))
        .route("/files", files.layer(RequestDecompressionLayer::new()))
        .route("/health", get(health))
        .fallback(unsupported)
}

async fn health(Caller { guest, .. }: Caller) -> Result<StatusCode> {
    guest.sandboxes.blocking(move |sandboxes| sandboxes.check_running(&guest.sandbox)).await?;
    Ok(StatusCode::NO_CONTENT)
}
