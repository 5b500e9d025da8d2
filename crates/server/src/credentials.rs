//! Takes the server's credentials out of a request, before any of it goes on to a guest.
//!
//! They are found by their value, wherever a client put them: SDKs, proxies and browsers each have
//! their own places. Whatever else the request holds stays, other bearer tokens included.

use axum::extract::Request;
use axum::http::uri::Parts;
use axum::http::{HeaderMap, HeaderValue, Uri, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::percent_decode;

use crate::error::{Error, Result};

pub const API_KEY_HEADER: &str = "x-api-key";
pub const TOKEN_HEADER: &str = "x-access-token";
pub const PORT_TOKEN_HEADER: &str = "e2b-traffic-access-token";

/// Removes each header, cookie and query parameter in which `has_secret` finds one.
pub fn remove_from(request: &mut Request, has_secret: impl Fn(&[u8]) -> bool) -> Result<()> {
    let leaks = |text: &[u8]| has_secret(&Vec::from_iter(percent_decode(text))) || has_secret(text);
    let headers = request.headers_mut();
    headers.remove(PORT_TOKEN_HEADER);
    // Trailers come too late to be looked at, and only those that this announces are passed on.
    headers.remove(header::TRAILER);
    *headers = clean_headers(headers, leaks);
    if leaks(request.uri().to_string().as_bytes()) {
        *request.uri_mut() = clean_uri(request.uri(), leaks)?;
    }
    Ok(())
}

fn clean_headers(headers: &HeaderMap, leaks: impl Fn(&[u8]) -> bool) -> HeaderMap {
    let mut clean = HeaderMap::with_capacity(headers.len());
    for (name, value) in headers {
        let bytes = value.as_bytes();
        if leaks(name.as_ref()) || basic_credentials(bytes).is_some_and(|plain| leaks(&plain)) {
            continue;
        }
        if !leaks(bytes) {
            clean.append(name, value.clone());
        } else if name == header::COOKIE {
            let others = without_leaks(bytes, b';', &leaks);
            if let Ok(others) = HeaderValue::from_bytes(others.trim_ascii())
                && !others.is_empty()
            {
                clean.append(name, others);
            }
        }
    }
    clean
}

fn clean_uri(uri: &Uri, leaks: impl Fn(&[u8]) -> bool) -> Result<Uri> {
    let mut target = uri.path().as_bytes().to_vec();
    if leaks(&target) {
        return Err(Error::invalid("the path holds a key or a token, which no sandbox may see"));
    }
    let query = without_leaks(uri.query().unwrap_or_default().as_bytes(), b'&', leaks);
    if !query.is_empty() {
        target.push(b'?');
        target.extend(query);
    }
    let mut parts = Parts::default();
    parts.path_and_query = Some(target.try_into().map_err(Error::invalid)?);
    Uri::from_parts(parts).map_err(Error::invalid)
}

fn without_leaks(list: &[u8], separator: u8, leaks: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let items = list.split(|byte| *byte == separator);
    items.filter(|item| !leaks(item)).collect::<Vec<_>>().join(&separator)
}

/// The `user:password` of a header value that uses the `Basic` scheme.
fn basic_credentials(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = str::from_utf8(value).ok()?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    BASE64_STANDARD_NO_PAD.decode(encoded.trim().trim_end_matches('=')).ok()
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use base64::prelude::BASE64_STANDARD;

    use super::*;
    use crate::secret::{Haystack, Secret};

    fn cleaned(key: &Secret, uri: &str, headers: &[(&str, String)]) -> Result<String> {
        let mut request = Request::builder().uri(uri);
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        let mut request = request.body(Body::empty()).unwrap();
        remove_from(&mut request, |text| Haystack::new(text).contains(key))?;
        Ok(format!("{} {:?}", request.uri(), request.headers()))
    }

    #[test]
    fn a_key_is_removed_wherever_it_is_and_all_else_stays() {
        for secret in [Secret::random(), Secret::parse("chosen-by_the-operator").unwrap()] {
            let key = secret.reveal();
            let headers = [
                ("authorization", format!("Bearer {key}")),
                ("authorization", "Bearer theirs".into()),
                (
                    "proxy-authorization",
                    format!("basic {}", BASE64_STANDARD.encode(format!("a:{key}"))),
                ),
                ("referer", format!("http://a.test/?k={}", key.replace('_', "%5F"))),
                ("cookie", format!("key={key}; a=1; quoted=\"{key}\"; b=2")),
                ("cookie", format!("key={key}")),
                (key, "in the name".into()),
            ];
            assert_eq!(
                cleaned(&secret, &format!("/a%20b?x=1&key={key}&y=%26"), &headers).unwrap(),
                r#"/a%20b?x=1&y=%26 {"authorization": "Bearer theirs", "cookie": "a=1; b=2"}"#
            );
            assert!(cleaned(&secret, &format!("/{key}/a"), &[]).is_err());
        }
    }

    #[test]
    fn a_key_of_another_server_stays() {
        let other = Secret::random().reveal().to_owned();
        let seen = cleaned(&Secret::random(), "/", &[(API_KEY_HEADER, other.clone())]);
        assert!(seen.unwrap().contains(&other));
    }
}
