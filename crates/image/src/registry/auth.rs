//! Answers a registry's `WWW-Authenticate` challenge with an `Authorization` value.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use ureq::Agent;

use crate::credentials::Credentials;
use crate::error::{Error, Result};
use crate::oci;
use crate::reference::Reference;

pub const MAX_REDIRECTS: u32 = 10;

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

/// None if the login, or the lack of one, is refused.
pub(crate) fn answer(
    agent: &Agent,
    reference: &Reference,
    challenge: &str,
    actions: &str,
    credentials: Option<&Credentials>,
) -> Result<Option<String>> {
    let basic = match credentials {
        Some(Credentials::Password { user, password }) => {
            Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
        }
        _ => None,
    };
    let (scheme, parameters) = challenge.split_once(' ').unwrap_or((challenge, ""));
    if !scheme.eq_ignore_ascii_case("bearer") {
        return Ok(basic);
    }
    let parameters = parse_parameters(parameters);
    let realm = parameters.get("realm").copied().unwrap_or_default();
    let is_acceptable =
        realm.starts_with("https://") || (!reference.tls && realm.starts_with("http://"));
    if !is_acceptable {
        return Err(Error::Invalid(format!(
            "{} asks for a login at {realm:?}, which is not an https URL",
            reference.registry
        )));
    }
    let scope = format!("repository:{}:{actions}", reference.repository);
    let mut fields = vec![("scope", scope.as_str())];
    fields.extend(parameters.get("service").map(|&service| ("service", service)));
    let response = match (credentials, basic) {
        (Some(Credentials::IdentityToken(token)), _) => {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("client_id", "ramet"),
                ("refresh_token", token),
            ]);
            agent.post(realm).send_form(fields)
        }
        (_, basic) => {
            let mut request = agent.get(realm).config().max_redirects(MAX_REDIRECTS).build();
            if let Some(basic) = basic {
                request = request.header("Authorization", basic);
            }
            request.query_pairs(fields).call()
        }
    };
    let response = response.map_err(|error| Error::Unreachable {
        registry: reference.registry.clone(),
        source: error.into(),
    })?;
    match response.status().as_u16() {
        200 => {}
        400..=403 => return Ok(None),
        status => {
            return Err(Error::Status {
                registry: reference.registry.clone(),
                status,
                detail: "its login service failed".to_owned(),
            });
        }
    }
    let body = oci::read_document(response.into_body().into_reader())?;
    let granted: TokenResponse = oci::parse("the registry's token", &body)?;
    Ok(granted.token.or(granted.access_token).map(|token| format!("Bearer {token}")))
}

/// `key="value",key=value`, where a quoted value may hold commas.
fn parse_parameters(mut text: &str) -> HashMap<String, &str> {
    let mut parameters = HashMap::new();
    while let Some((key, rest)) = text.split_once('=') {
        let (rest, end) = rest.strip_prefix('"').map_or((rest, ','), |rest| (rest, '"'));
        let (value, rest) = rest.split_once(end).unwrap_or((rest, ""));
        parameters.insert(key.trim_matches([' ', ',']).to_ascii_lowercase(), value);
        text = rest;
    }
    parameters
}
