//! Keys, tokens and ids that cannot be guessed.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// It has no `Debug` and no `==`, so it reaches no log and is only compared in constant time.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    /// Some SDKs check that a key has this form.
    pub fn random() -> Self {
        Self(format!("e2b_{}", random_hex::<20>()))
    }

    pub fn stored(text: &str) -> Option<Self> {
        // It is printed for a shell to read.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        (text.len() >= 16 && text.bytes().all(is_plain)).then(|| Self(text.into()))
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, offered: Option<&str>) -> bool {
        offered.is_some_and(|offered| self.0.as_bytes().ct_eq(offered.as_bytes()).into())
    }

    /// What an SDK puts in a URL, to let its holder do one thing to one file.
    pub fn sign(&self, path: &str, operation: &str, user: &str, expires: Option<i64>) -> Self {
        let expires = expires.map(|at| format!(":{at}")).unwrap_or_default();
        let digest = Sha256::digest(format!("{path}:{operation}:{user}:{}{expires}", self.0));
        Self(format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
    }
}

pub fn random_id() -> String {
    random_hex::<10>()
}

fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("a small request always succeeds");
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
