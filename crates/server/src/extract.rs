//! Reads requests: bounded in size, and refused in the API's own form of error.

use std::collections::BTreeMap;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};

/// Room for a command line as long as Linux takes.
pub const MAX_JSON: usize = 2 << 20;

pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = axum::body::to_bytes(request.into_body(), MAX_JSON).await;
        parse(&bytes.map_err(|why| stalled(&why).unwrap_or_else(over_limit))?).map(Self)
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let text = serde_json::to_string(&self.0).expect("answers are plain data");
        ([(header::CONTENT_TYPE, "application/json")], text).into_response()
    }
}

pub fn over_limit() -> Error {
    Error::too_large("a message may hold up to 2 MiB; send more as a file, or in parts")
}

/// The refusal that the listener put in place of the rest of a body, when its client fell silent.
pub fn stalled(why: &(dyn std::error::Error + 'static)) -> Option<Error> {
    let mut causes = std::iter::successors(Some(why), |why| why.source());
    causes.find_map(|cause| cause.downcast_ref::<Error>()).cloned()
}

/// The handler of every path and method that has no other.
pub async fn unsupported(request: Request) -> Error {
    Error::unsupported(format_args!("{} {}", request.method(), request.uri().path()))
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes }).map_err(Error::invalid)
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned> Query<T> {
    pub fn of(uri: &axum::http::Uri) -> Result<T> {
        serde_urlencoded::from_str(uri.query().unwrap_or_default())
            .map_err(|why| Error::invalid(format_args!("the query is wrong: {why}")))
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Self::of(&parts.uri).map(Self)
    }
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Flattened into a request, it refuses by name every other field that asks for something.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
pub struct NothingElse;

impl TryFrom<BTreeMap<String, Value>> for NothingElse {
    type Error = Error;

    fn try_from(fields: BTreeMap<String, Value>) -> Result<Self> {
        let asks = |name: &str, value: &Value| match value {
            Value::Null => false,
            // An empty list of these asks that no name be resolved.
            _ if name == "dnsServers" => true,
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        };
        match fields.iter().find(|(name, value)| asks(name, value)) {
            Some((name, _)) => Err(Error::unsupported(format_args!("`{name}`; leave it out"))),
            None => Ok(Self),
        }
    }
}
