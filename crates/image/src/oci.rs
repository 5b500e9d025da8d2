//! The OCI documents, as far as Ramet reads them. Docker's own have the same shape.

use std::collections::BTreeMap;
use std::io::Read;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::digest::Digest;
use crate::error::{Error, Result};

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const ACCEPTED_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const MAX_DOCUMENT: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub config: Descriptor,
    #[serde(default, deserialize_with = "nullable")]
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum Document {
    Manifest(Manifest),
    Index { manifests: Vec<IndexEntry> },
}

#[derive(Deserialize)]
pub(crate) struct IndexEntry {
    #[serde(flatten)]
    pub descriptor: Descriptor,
    pub platform: Option<Platform>,
}

#[derive(Deserialize)]
pub(crate) struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    #[serde(default)]
    variant: String,
}

#[derive(Deserialize)]
pub(crate) struct ImageFile {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default, deserialize_with = "nullable")]
    pub config: Config,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    #[serde(default, deserialize_with = "nullable")]
    pub diff_ids: Vec<Digest>,
}

/// How an image wants its commands run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    #[serde(deserialize_with = "nullable")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub working_dir: String,
    #[serde(deserialize_with = "nullable")]
    pub user: String,
}

fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

impl Platform {
    pub fn check(&self) -> Result<()> {
        if matches!((&*self.os, &*self.architecture), ("linux" | "", "amd64" | "")) {
            Ok(())
        } else {
            Err(Error::Platform(self.name()))
        }
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

/// The entry to run. The plainest variant wins, since a snapshot may move to an older CPU.
pub(crate) fn choose(entries: &[IndexEntry]) -> Result<&Descriptor> {
    let runnable = entries
        .iter()
        .filter(|entry| entry.platform.as_ref().is_none_or(|platform| platform.check().is_ok()));
    let best = runnable.min_by_key(|entry| {
        (entry.platform.is_none(), entry.platform.as_ref().map(|platform| &platform.variant))
    });
    let offered = || {
        entries
            .iter()
            .filter_map(|entry| Some(entry.platform.as_ref()?.name()))
            .collect::<Vec<_>>()
            .join(", ")
    };
    best.map(|entry| &entry.descriptor).ok_or_else(|| Error::Platform(offered()))
}

pub(crate) fn read_document(input: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)? as u64 > MAX_DOCUMENT {
        return Err(Error::Invalid("a manifest or configuration is over 8 MiB".to_owned()));
    }
    Ok(bytes)
}

pub(crate) fn parse<T: DeserializeOwned>(what: &'static str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|source| Error::Malformed { what, source })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn chosen(platforms: &[(&str, &str, &str)]) -> Result<u64> {
        let entry = |(size, (os, architecture, variant))| {
            let platform = json!({ "os": os, "architecture": architecture, "variant": variant });
            json!({ "digest": Digest::of(b""), "size": size, "platform": platform })
        };
        let entries: Vec<IndexEntry> =
            serde_json::from_value(platforms.iter().copied().enumerate().map(entry).collect())
                .unwrap();
        choose(&entries).map(|descriptor| descriptor.size)
    }

    #[test]
    fn an_index_yields_its_plainest_linux_amd64_image() {
        let others =
            [("linux", "arm64", "v8"), ("unknown", "unknown", ""), ("windows", "amd64", "")];
        assert_eq!(
            chosen(&[&others[..], &[("linux", "amd64", "v3"), ("linux", "amd64", "")]].concat())
                .unwrap(),
            4
        );
        assert!(
            chosen(&others)
                .unwrap_err()
                .to_string()
                .contains("linux/arm64, unknown/unknown, windows/amd64")
        );
    }
}
