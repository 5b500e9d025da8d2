//! Random ids, for layers, snapshots and VMs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Sixteen bytes, shown as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Id(pub [u8; 16]);

impl Id {
    /// One that nothing else has.
    pub fn random() -> Self {
        Self(random_bytes())
    }

    /// The reverse of `Display`. Anything that it would not have written is refused.
    pub fn parse(text: &str) -> Option<Self> {
        let id = Self(u128::from_str_radix(text, 16).ok()?.to_be_bytes());
        (id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// From the kernel's generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    #[cfg(target_os = "linux")]
    let filled = rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty());
    #[cfg(windows)]
    let filled = getrandom::fill(&mut bytes);
    filled.expect("a small request always succeeds");
    bytes
}
