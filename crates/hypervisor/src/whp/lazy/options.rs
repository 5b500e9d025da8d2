//! What a caller can ask about the registration of a VM's RAM.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// The default of [`Options::eager_prefix`]. Boot structures and a small kernel lie below it.
pub const LOW_PREFIX: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Registration {
    #[default]
    Eager,
    Lazy,
}

impl FromStr for Registration {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "eager" => Ok(Self::Eager),
            "lazy" => Ok(Self::Lazy),
            _ => Err("write lazy or eager"),
        }
    }
}

impl fmt::Display for Registration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Eager => "eager",
            Self::Lazy => "lazy",
        })
    }
}

/// How a VM's RAM is to be registered. Ranges are guest-physical, and grow to whole pages.
#[derive(Clone, Debug)]
pub struct Options {
    pub registration: Registration,
    /// How many bytes from address 0 are registered before the guest runs, even when the rest is
    /// lazy. It saves a guest the faults on what it is sure to touch at once.
    pub eager_prefix: u64,
    /// Whether all of RAM has been made resident, which says that first touches must be cheap.
    pub prefaulted: bool,
    /// What a device holds in place behind the VMM's back.
    pub pinned: Vec<Range<u64>>,
    /// What the hypervisor reads or writes by itself, with no exit on which to register it.
    pub hypervisor_accessed: Vec<Range<u64>>,
    /// Where a guest's write ends the VM with [`crate::Error::ReadOnly`].
    pub read_only: Vec<Range<u64>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            registration: Registration::default(),
            eager_prefix: LOW_PREFIX,
            prefaulted: false,
            pinned: Vec::new(),
            hypervisor_accessed: Vec::new(),
            read_only: Vec::new(),
        }
    }
}
