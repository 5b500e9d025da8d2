//! Who a request to a sandbox's own API is for.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::error::{Error, Result};
use crate::extract::header;
use crate::guest::Guest;

/// The sandbox that a request is for, and the account in it.
pub struct Caller {
    pub guest: Guest,
    pub user: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let guest =
            parts.extensions.remove().ok_or_else(|| Error::failed("no sandbox is named"))?;
        let authorization = header(&parts.headers, "authorization");
        let Some(encoded) = authorization.and_then(|value| value.strip_prefix("Basic ")) else {
            return Ok(Self { guest, user: None });
        };
        let malformed = || Error::invalid("Authorization must be `Basic`, and name a user");
        Ok(Self { guest, user: Some(user_name(encoded).ok_or_else(malformed)?) })
    }
}

fn user_name(encoded: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(encoded).ok()?;
    let (user, _password) = str::from_utf8(&bytes).ok()?.rsplit_once(':')?;
    Some(user.into())
}
