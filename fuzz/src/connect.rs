//! The envelopes of a Connect request, in whatever pieces they arrive.

use std::convert::Infallible;

use axum::body::Body;
use futures_util::{FutureExt, stream};
use ramet_server::Incoming;
use serde_json::Value;

pub fn connect(input: &[u8]) {
    let Some((size, body)) = input.split_first() else { return };
    assert_eq!(messages(body, usize::from(*size) + 1), messages(body, usize::MAX));
}

/// Those that parse, and whether the body then ended cleanly.
fn messages(body: &[u8], piece: usize) -> (Vec<Value>, bool) {
    let pieces: Vec<_> =
        body.chunks(piece).map(|part| Ok::<_, Infallible>(part.to_vec())).collect();
    let mut incoming = Incoming::new(Body::from_stream(stream::iter(pieces)));
    let mut all = Vec::new();
    loop {
        match incoming.next().now_or_never().expect("the whole body is there") {
            Ok(Some(message)) => all.push(message),
            end => return (all, end.is_ok()),
        }
    }
}
