//! Keys, tokens and ids that cannot be guessed.

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

const PREFIX: &str = "e2b_";
const SECRET_BYTES: usize = 20;
const ID_BYTES: usize = 10;

/// It has no `Debug` and no `==`, so it reaches no log and is only compared in constant time.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// Some SDKs check that a key has this form.
    pub fn random() -> Self {
        Self(format!("{PREFIX}{}", random_hex::<SECRET_BYTES>()))
    }

    pub fn parse(text: &str) -> Option<Self> {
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

/// Text that may have secrets in it.
pub struct Haystack<'a> {
    text: &'a [u8],
    /// The parts that have the form of [`Secret::random`]. With these in a set whose hash is keyed,
    /// looking for many secrets is quick, and its time says nothing of a near miss.
    candidates: HashSet<&'a [u8]>,
}

impl<'a> Haystack<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        let windows = text.windows(PREFIX.len() + 2 * SECRET_BYTES);
        Self { text, candidates: windows.filter(|part| has_generated_form(part)).collect() }
    }

    /// If not, it holds no secret that the server made.
    pub fn has_candidates(&self) -> bool {
        !self.candidates.is_empty()
    }

    pub fn contains(&self, secret: &Secret) -> bool {
        let secret = secret.0.as_bytes();
        if has_generated_form(secret) {
            self.candidates.contains(secret)
        } else {
            self.text.windows(secret.len()).any(|part| part.ct_eq(secret).into())
        }
    }
}

fn has_generated_form(text: &[u8]) -> bool {
    text.strip_prefix(PREFIX.as_bytes()).is_some_and(|digits| is_hex(digits, SECRET_BYTES))
}

pub fn random_id() -> String {
    random_hex::<ID_BYTES>()
}

/// Whether [`random_id`] could have made it.
pub fn is_id(text: &str) -> bool {
    is_hex(text.as_bytes(), ID_BYTES)
}

fn is_hex(digits: &[u8], bytes: usize) -> bool {
    digits.len() == 2 * bytes && digits.iter().all(u8::is_ascii_hexdigit)
}

fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("a small request always succeeds");
    hex(&bytes)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
