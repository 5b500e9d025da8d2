//! `/files`: streams files out of a sandbox and into it. The host holds none of them.

use std::collections::BTreeMap;

use axum::body::{Body, Bytes};
use axum::extract::Request as HttpRequest;
use axum::http::{HeaderMap, Method, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use ramet_protocol::files::{Reply, Request};
use serde::Deserialize;
use serde_json::{Value, json};

use super::caller::Caller;
use super::files::{describe, reply, unexpected_reply};
use crate::channel::Channel;
use crate::error::{Error, Result};
use crate::extract::{Json, Query, header, stalled};
use crate::secret::Secret;

const CHUNK: usize = 256 << 10;
const MAX_FILES: usize = 10_000;

#[derive(Deserialize)]
pub struct Target {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// A URL that stands in for the sandbox's token, for one operation on one path.
pub struct Signed {
    target: Target,
    operation: &'static str,
}

impl Signed {
    pub fn of(request: &HttpRequest) -> Result<Option<Self>> {
        let operation = match (request.uri().path(), request.method()) {
            ("/files", &Method::GET) => "read",
            ("/files", &Method::POST) => "write",
            _ => return Ok(None),
        };
        let target: Target = Query::of(request.uri())?;
        if target.signature_expiration.is_some_and(|at| at < Timestamp::now().as_second()) {
            // In E2B's words, which clients compare.
            return Err(Error::unauthorized("signature is already expired"));
        }
        Ok(target.signature.is_some().then_some(Self { target, operation }))
    }

    pub fn is_by(&self, token: &Secret) -> bool {
        let Target { path, username, signature, signature_expiration } = &self.target;
        let [path, user] = [path, username].map(|text| text.as_deref().unwrap_or_default());
        token.sign(path, self.operation, user, *signature_expiration).matches(signature.as_deref())
    }
}

pub async fn download(caller: Caller, Query(target): Query<Target>) -> Result<Response> {
    let path = target.path.ok_or_else(|| Error::invalid("name the file in `path`"))?;
    let caller = Caller { user: target.username, ..caller };
    let (first, channel) = caller.ask_files(Request::Read { path }).await?;
    let chunks = stream::try_unfold((Some(first), channel), async |(first, mut channel)| {
        let next = match first {
            Some(first) => first,
            None => reply(channel.answer().await?)?,
        };
        match next {
            Reply::Data(bytes) => Ok(Some((bytes, (None, channel)))),
            Reply::Done => Ok(None),
            _ => Err(unexpected_reply()),
        }
    });
    // A browser that opens a signed URL must not run what the guest wrote.
    let headers =
        [("content-type", "application/octet-stream"), ("x-content-type-options", "nosniff")];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

pub async fn upload(
    caller: Caller,
    Query(target): Query<Target>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>> {
    let settings = &caller.guest.sandboxes.settings;
    let most = settings.max_upload;
    let too_large = Error::too_large(format_args!(
        "an upload may hold up to {most} bytes; raise {}",
        settings.names.max_upload
    ));
    let length = header(&headers, "content-length").and_then(|text| text.parse::<u64>().ok());
    if length.is_some_and(|length| length > most) {
        return Err(too_large);
    }
    let metadata = headers.iter().filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix("x-metadata-")?.into(), value.to_str().ok()?.into()))
    });
    let channel = Caller { user: target.username, ..caller }.files().await?;
    let mut upload = Upload { channel, metadata: metadata.collect(), too_large, left: most };
    let named =
        |path: Option<String>| path.ok_or_else(|| Error::invalid("name the file in `path`"));
    let body = body.into_data_stream();

    let Ok(boundary) =
        multer::parse_boundary(header(&headers, CONTENT_TYPE.as_str()).unwrap_or(""))
    else {
        return Ok(Json(vec![upload.write(named(target.path)?, body).await?]));
    };
    // The parser buffers a body for as long as it is ready, and a compressed one always is.
    let mut buffered = 0;
    let body = body.then(move |chunk| {
        buffered += chunk.as_ref().map_or(0, Bytes::len);
        let is_enough = buffered >= CHUNK;
        buffered %= CHUNK;
        async move {
            if is_enough {
                tokio::task::yield_now().await;
            }
            chunk
        }
    });
    let limits = multer::Constraints::new().size_limit(multer::SizeLimit::new().whole_stream(most));
    let mut parts = multer::Multipart::with_constraints(body, boundary, limits);
    let mut written = Vec::new();
    while let Some(part) = parts.next_field().await.map_err(broken)? {
        if written.len() == MAX_FILES {
            return Err(Error::too_large(format_args!("send up to {MAX_FILES} files at once")));
        }
        // A path in the query wins, since that is the one that a signature covers.
        let path = target.path.clone().or_else(|| part.file_name().map(unescape));
        written.push(upload.write(named(path)?, part).await?);
    }
    Ok(Json(written))
}

/// Undoes what form encoders do to the characters that would end a quoted file name.
fn unescape(name: &str) -> String {
    name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r").replace("\\\\", "\\")
}

struct Upload {
    channel: Channel,
    metadata: BTreeMap<String, String>,
    /// The bytes that may still come, and the refusal of any more.
    left: u64,
    too_large: Error,
}

impl Upload {
    async fn write<E: std::error::Error + 'static>(
        &mut self,
        path: String,
        mut chunks: impl Stream<Item = std::result::Result<Bytes, E>> + Unpin,
    ) -> Result<Value> {
        let start = Request::Write { path, metadata: self.metadata.clone() };
        let mut all_sent = self.channel.send(&start).await.is_ok();
        // The body is read even after the guest has refused it, or the client would miss the answer.
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(broken)?;
            self.left =
                self.left.checked_sub(chunk.len() as u64).ok_or_else(|| self.too_large.clone())?;
            for piece in chunk.chunks(CHUNK) {
                all_sent =
                    all_sent && self.channel.send(&Request::Data(piece.into())).await.is_ok();
            }
        }
        // `Done` is what replaces the file, so it must not follow a piece that was lost.
        if all_sent {
            _ = self.channel.send(&Request::Done).await;
        }
        let Reply::Entry(entry) = reply(self.channel.answer().await?)? else {
            return Err(unexpected_reply());
        };
        let name = &describe(&entry)["name"];
        Ok(json!({ "name": name, "path": entry.path, "type": "file", "metadata": entry.metadata }))
    }
}

fn broken(why: impl std::error::Error + 'static) -> Error {
    stalled(&why).unwrap_or_else(|| Error::invalid(format_args!("cannot read the upload: {why}")))
}
