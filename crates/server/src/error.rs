//! The one error type. Its status decides which exception an SDK raises.

use std::fmt::{self, Display};

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use ramet_manager::ErrorKind;
use serde_json::json;

pub type Result<T> = std::result::Result<T, Error>;

/// What failed, on what, and what to do about it.
#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) status: StatusCode,
    message: String,
}

impl Error {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub(crate) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub(crate) fn limit_reached(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub(crate) fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub(crate) fn failed(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(crate) fn unsupported(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format_args!("Ramet does not support {what}"))
    }

    pub(crate) fn unreachable(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, message)
    }

    pub(crate) fn no_such_sandbox(id: &str) -> Self {
        Self::not_found(format_args!("there is no sandbox {id:?}; it may have timed out"))
    }

    /// SDKs know a sandbox that is not running by the words "was not found".
    pub(crate) fn not_running(id: &str) -> Self {
        Self::unreachable(format_args!("sandbox {id} was not found among the running ones"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<ramet_manager::Error> for Error {
    fn from(error: ramet_manager::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound => Self::not_found(error),
            ErrorKind::Taken | ErrorKind::WrongState => Self::conflict(error),
            ErrorKind::Invalid => Self::invalid(error),
            _ => Self::failed(error),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let body = json!({ "code": self.status.as_u16(), "message": self.message }).to_string();
        // Left to itself, an SDK would sleep and ask again before it showed a refusal.
        let retry = if self.status == StatusCode::SERVICE_UNAVAILABLE { "true" } else { "false" };
        let headers = [(CONTENT_TYPE.as_str(), "application/json"), ("should-retry", retry)];
        let mut response = (self.status, headers, body).into_response();
        response.extensions_mut().insert(self);
        response
    }
}
