//! Finds a registry's login where Docker keeps it: in `config.json`, or with the helper program named there.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::reference::DOCKER_HUB;

/// What Docker calls Docker Hub in its configuration.
const HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone, PartialEq, Eq)]
pub enum Credentials {
    Password { user: String, password: String },
    IdentityToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, StoredLogin>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredLogin {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

/// The login for `registry`, from `$DOCKER_CONFIG` or else `~/.docker`.
pub fn docker_credentials(registry: &str) -> Result<Option<Credentials>> {
    let folder = std::env::var_os("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(crate::home_folder()?.join(".docker")));
    folder.map_or(Ok(None), |folder| look_up(&folder.join("config.json"), registry, Command::new))
}

fn look_up(
    path: &Path,
    registry: &str,
    command: impl FnOnce(String) -> Command,
) -> Result<Option<Credentials>> {
    let refuse = |problem| Error::Credentials { origin: path.display().to_string(), problem };
    let config: DockerConfig = match std::fs::read(path) {
        Ok(bytes) => parse(&bytes).map_err(refuse)?,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(refuse(error.to_string())),
    };
    let helper = find(&config.cred_helpers, registry).unwrap_or(&config.creds_store);
    if helper.contains('/') {
        return Err(refuse(format!("{helper:?} is not the name of a credential helper")));
    }
    if !helper.is_empty() {
        let program = format!("docker-credential-{helper}");
        let server = if registry == DOCKER_HUB { HUB_KEY } else { registry };
        return ask_helper(command(program.clone()), server)
            .map_err(|problem| Error::Credentials { origin: program, problem });
    }
    find(&config.auths, registry).map_or(Ok(None), |stored| stored.decode().map_err(refuse))
}

/// The parser's own message could quote a secret.
fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(bytes)
        .map_err(|error| format!("its JSON is malformed at line {}", error.line()))
}

/// Keys may be hosts or URLs.
fn find<'a, T>(table: &'a BTreeMap<String, T>, registry: &str) -> Option<&'a T> {
    let matches = |key: &str| {
        let host =
            key.split_once("://").map_or(key, |(_, rest)| rest.split('/').next().unwrap_or(rest));
        host == registry || (registry == DOCKER_HUB && host == "index.docker.io")
    };
    table.iter().find(|(key, _)| matches(key)).map(|(_, value)| value)
}

fn ask_helper(mut command: Command, server: &str) -> Result<Option<Credentials>, String> {
    let output = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().and_then(
        |mut child| {
            // A helper may exit without reading; its status then tells.
            if let Some(mut stdin) = child.stdin.take() {
                _ = stdin.write_all(server.as_bytes());
            }
            child.wait_with_output()
        },
    );
    let output = output
        .map_err(|error| format!("{error}; install it, or remove it from Docker's config.json"))?;
    if output.status.success() {
        return parse::<StoredLogin>(&output.stdout)?.decode();
    }
    let message = String::from_utf8_lossy(&output.stdout);
    if message.contains("credentials not found") {
        Ok(None)
    } else {
        Err(format!("it failed with {:?}", message.trim()))
    }
}

impl StoredLogin {
    fn decode(&self) -> Result<Option<Credentials>, String> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Credentials::IdentityToken(self.identitytoken.clone())));
        }
        let pair = BASE64_STANDARD
            .decode(&self.auth)
            .ok()
            .and_then(|pair| String::from_utf8(pair).ok())
            .ok_or("an \"auth\" value is not base64")?;
        Ok(match pair.split_once(':').unwrap_or((&self.username, &self.password)) {
            ("", "") => None,
            ("<token>", token) => Some(Credentials::IdentityToken(token.to_owned())),
            (user, password) => {
                Some(Credentials::Password { user: user.to_owned(), password: password.to_owned() })
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(config: &str, registry: &str) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let helper = |program| {
            let script = r#"read server; case $server in
                unknown) echo credentials not found in native keychain; exit 1;;
                locked) echo the keychain is locked; exit 1;;
                *) printf '{"Username": "%s %s", "Secret": "%s"}' "$0" "$1" "$server";; esac"#;
            let mut command = Command::new("sh");
            command.args(["-c", script]).arg(program);
            command
        };
        Ok(match look_up(file.path(), registry, helper)? {
            Some(Credentials::Password { user, password }) => format!("{user}|{password}"),
            Some(Credentials::IdentityToken(token)) => token,
            None => String::new(),
        })
    }

    #[test]
    fn logins_come_from_the_file_or_the_helper_that_it_names() {
        let auths = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "bWU6YTpi"}, "t.example": {"identitytoken": "token"}}}"#;
        let helpers = r#"{"credsStore": "all", "credHelpers": {"r.example": "own"}}"#;
        for (config, registry, expected) in [
            (auths, "docker.io", "me|a:b"),
            (auths, "t.example", "token"),
            (auths, "t.example:5000", ""),
            (helpers, "r.example", "docker-credential-own get|r.example"),
            (helpers, "docker.io", "docker-credential-all get|https://index.docker.io/v1/"),
            (helpers, "unknown", ""),
        ] {
            assert_eq!(found(config, registry).unwrap(), expected);
        }
        assert!(
            found(helpers, "locked").unwrap_err().to_string().contains("the keychain is locked")
        );
        assert!(!found(r#"{"auths": "secret"}"#, "a").unwrap_err().to_string().contains("secret"));
    }
}
