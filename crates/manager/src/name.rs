//! Names of VMs and snapshots, and random ids. Both are safe to use as file names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const LONGEST: usize = 63;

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

    /// A name that starts like `stem`, and that nobody else has.
    pub(crate) fn generate(stem: &str) -> Self {
        let stem = stem.trim_start_matches('_');
        Self(format!("{}-{}", &stem[..stem.len().min(LONGEST - 9)], &Id::random().to_string()[..8]))
    }

    /// For what Ramet makes for itself. Users cannot take such a name, and lists leave it out.
    pub(crate) fn internal(kind: &str, key: impl fmt::Debug) -> Self {
        Self(format!("_{kind}-{}", &blake3::hash(format!("{key:?}").as_bytes()).to_hex()[..24]))
    }

    pub(crate) fn is_internal(&self) -> bool {
        self.0.starts_with('_')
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

impl FromStr for Name {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
        if !starts_well || name.len() > LONGEST || !name.chars().all(allowed) {
            return Err(Error::invalid(format_args!(
                "{name:?} is not a name: use up to {LONGEST} letters, digits, '.', '_' and '-', \
                 starting with a letter or a digit"
            )));
        }
        Ok(Self(name.into()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Id(pub [u8; 16]);

impl Id {
    pub fn random() -> Self {
        Self(random_bytes())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::rand::getrandom(&mut bytes[..], flags).expect("a small request always succeeds");
    bytes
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
