//! Names of VMs and snapshots. They are safe to use as file names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::id::Id;

const MAX_LENGTH: usize = 63;
const HASH_DIGITS: usize = 24;

/// The name of a VM or a snapshot: up to 63 letters, digits, `.`, `_` and `-`, starting with a
/// letter or a digit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// For Ramet's own crates.
#[doc(hidden)]
impl Name {
    /// A name that starts like `stem`, and that nobody else has.
    pub fn generate(stem: &str) -> Self {
        let stem = stem.trim_start_matches('_');
        let stem = &stem[..stem.len().min(MAX_LENGTH - 9)];
        Self(format!("{stem}-{}", &Id::random().to_string()[..8]))
    }

    /// For what Ramet makes for itself. Users cannot take such a name, and lists leave it out.
    /// Stored data is found by these names, so the bytes of `key` are part of the stored format.
    pub fn internal(kind: &str, key: impl AsRef<[u8]>) -> Self {
        Self(format!("_{kind}-{}", &blake3::hash(key.as_ref()).to_hex()[..HASH_DIGITS]))
    }

    /// The `kind` that it was made with, if it is an internal name.
    pub fn internal_kind(&self) -> Option<&str> {
        let (kind, hash) = self.0.strip_prefix('_')?.rsplit_once('-')?;
        let is_hash = hash.len() == HASH_DIGITS && hash.bytes().all(|c| c.is_ascii_hexdigit());
        is_hash.then_some(kind)
    }

    pub fn is_internal(&self) -> bool {
        self.0.starts_with('_')
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        if !starts_well || text.len() > MAX_LENGTH || !text.chars().all(allowed) {
            return Err(Error::invalid(format_args!(
                "{text:?} is not a name: use up to {MAX_LENGTH} letters, digits, '.', '_' and '-', \
                 starting with a letter or a digit"
            )));
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    /// Unlike parsing, takes the names that Ramet makes for itself too.
    fn try_from(name: String) -> Result<Self> {
        name.strip_prefix('_').unwrap_or(&name).parse::<Self>()?;
        Ok(Self(name))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_a_path_or_a_flag() {
        for bad in ["", ".", "..", "../x", "a/b", "-f", "_own", "a b", "é", "a\n", &"a".repeat(64)]
        {
            assert!(bad.parse::<Name>().is_err(), "{bad:?}");
        }
        assert!(Name::try_from("_../x".to_owned()).is_err());
        let longest: Name = "a".repeat(63).parse().unwrap();
        Name::generate(longest.as_str()).as_str().parse::<Name>().unwrap();
    }
}
