//! What can go wrong with an image, in words for its user.

use std::io;
use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Text that a registry or an archive supplied is quoted, which escapes its control characters.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{text:?} is not an image reference: {problem}")]
    Reference { text: String, problem: &'static str },
    #[error("cannot read {path:?}: {source}")]
    File { path: PathBuf, source: io::Error },
    #[error("cannot reach the registry {registry}: {source}")]
    Unreachable { registry: String, source: Box<ureq::Error> },
    #[error(
        "{registry} refused {login} for {repository}; check the name, or log in with `docker \
         login {registry}` or `skopeo login --authfile ~/.docker/config.json {registry}`"
    )]
    Refused { registry: String, repository: String, login: &'static str },
    #[error("{0} was not found; check the name and the tag")]
    NotFound(String),
    #[error("the registry {registry} answered with status {status}: {detail:?}")]
    Status { registry: String, status: u16, detail: String },
    #[error("the registry {registry} is busy, and asks to be tried again in {} s", wait.as_secs())]
    Busy { registry: String, wait: std::time::Duration },
    #[error("cannot get a login from {origin}: {problem}")]
    Credentials { origin: String, problem: String },
    #[error("the image is for {0:?}, and Ramet runs only linux/amd64; use an image built for that")]
    Platform(String),
    #[error("{what} is not in a form that Ramet reads: {source}")]
    Malformed { what: &'static str, source: serde_json::Error },
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}
