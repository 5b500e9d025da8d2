//! The Connect protocol, with JSON: its errors, and its streams of enveloped messages.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::Request;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::extract::{self, Json, MAX_JSON, header};
use crate::listener::MayStayUnread;

const STREAM: &str = "application/connect+json";
const LAST: u8 = 2;
/// Shorter than the idle limit of common proxies.
const KEEPALIVE: Duration = Duration::from_secs(25);

/// Refuses other encodings, and gives errors the form that Connect clients expect.
pub async fn middleware(request: Request, next: Next) -> Response {
    let kind = header(request.headers(), "content-type").unwrap_or_default();
    let is_stream = kind.starts_with(STREAM);
    if !is_stream && !kind.starts_with("application/json") {
        let why = format_args!("Ramet speaks Connect with JSON, and not {kind:?}");
        return Error::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why).into_response();
    }
    let response = next.run(request).await;
    let Some(error) = response.extensions().get::<Error>().cloned() else { return response };
    let mut response = match is_stream {
        true => ([(CONTENT_TYPE, STREAM)], last(Some(&error))).into_response(),
        false => (error.status, Json(describe(&error))).into_response(),
    };
    response.extensions_mut().insert(error);
    response
}

fn describe(error: &Error) -> Value {
    let code = match error.status {
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => "invalid_argument",
        StatusCode::UNAUTHORIZED => "unauthenticated",
        StatusCode::NOT_FOUND => "not_found",
        StatusCode::CONFLICT => "already_exists",
        StatusCode::TOO_MANY_REQUESTS | StatusCode::INSUFFICIENT_STORAGE => "resource_exhausted",
        StatusCode::NOT_IMPLEMENTED => "unimplemented",
        StatusCode::BAD_GATEWAY => "unavailable",
        StatusCode::GATEWAY_TIMEOUT | StatusCode::REQUEST_TIMEOUT => "deadline_exceeded",
        _ => "internal",
    };
    json!({ "code": code, "message": error.to_string() })
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let length = u32::try_from(text.len()).expect("the agent's messages are far smaller");
    [&[flags][..], &length.to_be_bytes(), text.as_bytes()].concat().into()
}

fn last(error: Option<&Error>) -> Bytes {
    envelope(LAST, &error.map_or_else(|| json!({}), |error| json!({ "error": describe(error) })))
}

/// The answer of a call that takes a stream, and gives one message.
pub fn single(message: &Value) -> Response {
    ([(CONTENT_TYPE, STREAM)], [envelope(0, message), last(None)].concat()).into_response()
}

pub trait MessageStream: Send + 'static {
    /// Must lose nothing if it is cancelled.
    fn next(&mut self) -> impl Future<Output = Result<Option<Value>>> + Send;

    fn keepalive() -> Value;
}

/// The source is asked only as fast as the client reads, and is dropped when the client goes.
pub fn respond<S: MessageStream>(first: &Value, source: S) -> Response {
    let rest = stream::unfold(Some(source), async |source| {
        let mut source = source?;
        Some(match tokio::time::timeout(KEEPALIVE, source.next()).await {
            Ok(Ok(Some(message))) => (envelope(0, &message), Some(source)),
            Ok(end) => (last(end.as_ref().err()), None),
            Err(_) => (envelope(0, &S::keepalive()), Some(source)),
        })
    });
    let messages = stream::iter([envelope(0, first)]).chain(rest).map(Ok::<_, Infallible>);
    ([(CONTENT_TYPE, STREAM)], Extension(MayStayUnread), Body::from_stream(messages))
        .into_response()
}

/// The messages of a request.
pub struct Incoming {
    body: BodyDataStream,
    unread: Vec<u8>,
}

impl Incoming {
    pub fn new(body: Body) -> Self {
        Self { body: body.into_data_stream(), unread: Vec::new() }
    }

    /// Reads to the end of the body too, which lets the connection be used again.
    pub async fn only<T: DeserializeOwned>(body: Body) -> Result<T> {
        let mut incoming = Self::new(body);
        match (incoming.next().await?, incoming.next::<Value>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(Error::invalid("this call takes exactly one message")),
        }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(([flags, length @ ..], rest)) = self.unread.split_first_chunk::<5>() {
                let length = u32::from_be_bytes(*length) as usize;
                if *flags != 0 {
                    return Err(Error::unsupported("compressed messages"));
                } else if length > MAX_JSON {
                    return Err(extract::over_limit());
                } else if let Some(message) = rest.get(..length) {
                    let message = extract::parse(message);
                    self.unread.drain(..5 + length);
                    return message.map(Some);
                }
            }
            match self.body.next().await {
                Some(Ok(bytes)) => self.unread.extend_from_slice(&bytes),
                Some(Err(why)) if let Some(error) = extract::stalled(&why) => return Err(error),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(Error::invalid("the request ended in the middle of a message")),
            }
        }
    }
}
