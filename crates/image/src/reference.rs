//! How users spell an image. Parsing looks at the text alone, never at the file system.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use crate::digest::Digest;
use crate::error::Error;

pub(crate) const DOCKER_HUB: &str = "docker.io";
const PATH_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const ARCHIVE_SUFFIXES: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Registry(Reference),
    /// A layout, an archive or a root file system. `name` picks one of several images in it.
    Path {
        path: PathBuf,
        name: Option<String>,
    },
}

/// A manifest in a registry. Every part is checked, so it is safe in a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub(crate) registry: String,
    pub(crate) repository: String,
    tag: Option<String>,
    pub(crate) digest: Option<Digest>,
    pub(crate) tls: bool,
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if let Some(rest) = PATH_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix)) {
            let (path, name) = rest
                .split_once(':')
                .map_or((rest, None), |(path, name)| (path, Some(name.to_owned())));
            return Ok(Self::Path { path: path.into(), name });
        }
        if text.starts_with(['/', '.'])
            || ARCHIVE_SUFFIXES.iter().any(|suffix| text.ends_with(suffix))
        {
            return Ok(Self::Path { path: text.into(), name: None });
        }
        text.parse().map(Self::Registry)
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |problem| Error::Reference { text: text.to_owned(), problem };
        let (tls, rest) = match text.split_once("://") {
            Some(("http", rest)) => (Some(false), rest),
            Some(("https", rest)) => (Some(true), rest),
            Some(("docker", rest)) => (None, rest),
            Some(_) => return Err(refuse("the only schemes are https://, http:// and docker://")),
            None => (None, text),
        };
        let (rest, digest) = match rest.split_once('@') {
            Some((rest, digest)) => {
                let malformed = |_| refuse("write a digest as sha256: and 64 hex digits");
                (rest, Some(digest.parse().map_err(malformed)?))
            }
            None => (rest, None),
        };
        let (registry, rest) = match rest.split_once('/') {
            Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
            _ => (DOCKER_HUB, rest),
        };
        let (repository, tag) =
            rest.split_once(':').map_or((rest, None), |(repository, tag)| (repository, Some(tag)));

        let made_of = |text: &str, marks: &str| {
            text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let is_word = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && made_of(text, "._-")
        };
        if !made_of(registry, ".-:[]") {
            return Err(refuse("the registry must be HOST or HOST:PORT"));
        }
        if repository.len() > 255
            || !repository.split('/').all(is_word)
            || repository.contains(char::is_uppercase)
        {
            return Err(refuse(
                "a repository has lower-case letters, digits, '.', '_', '-' and '/'; start a \
                 path with ./",
            ));
        }
        if tag.is_some_and(|tag| tag.len() > 128 || !is_word(tag)) {
            return Err(refuse("a tag has up to 128 letters, digits, '.', '_' and '-'"));
        }
        let official = registry == DOCKER_HUB && !repository.contains('/');
        Ok(Self {
            registry: registry.to_ascii_lowercase(),
            repository: if official {
                format!("library/{repository}")
            } else {
                repository.to_owned()
            },
            tag: digest.is_none().then(|| tag.unwrap_or("latest").to_owned()),
            digest,
            tls: tls.unwrap_or(!is_loopback(registry)),
        })
    }
}

impl Reference {
    /// The manifest with this digest, in the same repository.
    pub fn at(self, digest: Digest) -> Self {
        Self { tag: None, digest: Some(digest), ..self }
    }

    /// The tag, or else the digest.
    pub(crate) fn version(&self) -> String {
        self.digest.as_ref().map(Digest::to_string).or_else(|| self.tag.clone()).unwrap_or_default()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Registry(reference) => reference.fmt(f),
            Self::Path { path, name: None } => path.display().fmt(f),
            Self::Path { path, name: Some(name) } => write!(f, "oci:{}:{name}", path.display()),
        }
    }
}

/// The same for every spelling of one reference.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mark = if self.digest.is_some() { '@' } else { ':' };
        write!(f, "{}/{}{mark}{}", self.registry, self.repository, self.version())
    }
}

/// Every name under `localhost` stands for this machine (RFC 6761).
pub(crate) fn is_localhost(host: &str) -> bool {
    host.rsplit('.').next() == Some("localhost")
}

pub(crate) fn is_loopback(registry: &str) -> bool {
    let host = registry
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(registry, |(host, _)| host);
    is_localhost(host)
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_completed_as_docker_completes_them() {
        let digest = Digest::of(b"");
        for (text, full, tls) in [
            ("python", "docker.io/library/python:latest", true),
            ("python:3.12", "docker.io/library/python:3.12", true),
            ("docker://index.docker.io/me/app", "docker.io/me/app:latest", true),
            ("r.example:5000/a/b:V_1", "r.example:5000/a/b:V_1", true),
            ("http://r.example/a", "r.example/a:latest", false),
            ("localhost/a", "localhost/a:latest", false),
            ("127.0.0.1:5000/a", "127.0.0.1:5000/a:latest", false),
            ("[::1]:5000/a", "[::1]:5000/a:latest", false),
            ("https://localhost:5000/a", "localhost:5000/a:latest", true),
            ("localhost.example/a", "localhost.example/a:latest", true),
            (&format!("a:1@{digest}"), &format!("docker.io/library/a@{digest}"), true),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!((reference.to_string().as_str(), reference.tls), (full, tls));
        }
    }

    #[test]
    fn text_that_would_change_a_url_is_refused() {
        for text in [
            "",
            "Python",
            "a/../b",
            "a//b",
            "a?x",
            "a:b/c#d",
            "a:",
            "a:t?x",
            "a@sha256:12",
            "a b",
            "r.example\r\n/a",
            "ftp://a",
        ] {
            assert!(text.parse::<Source>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn paths_are_told_by_their_spelling() {
        for (text, path, name) in [
            ("./a:b", "./a:b", None),
            ("/a", "/a", None),
            ("a.tar.gz", "a.tar.gz", None),
            ("oci:a:b:c", "a", Some("b:c")),
        ] {
            assert_eq!(
                text.parse::<Source>().unwrap(),
                Source::Path { path: path.into(), name: name.map(str::to_owned) }
            );
        }
    }
}
