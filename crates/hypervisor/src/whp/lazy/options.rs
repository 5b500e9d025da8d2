//! What a caller can ask about the registration of a VM's RAM.

use std::ops::Range;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Registration {
    #[default]
    Eager,
    Lazy,
}

/// How a VM's RAM is to be registered. Ranges are guest-physical, and grow to whole pages.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub registration: Registration,
    /// Whether all of RAM has been made resident, which says that first touches must be cheap.
    pub prefaulted: bool,
    /// What a device holds in place behind the VMM's back.
    pub pinned: Vec<Range<u64>>,
    /// What the hypervisor reads or writes by itself, with no exit on which to register it.
    pub hypervisor_accessed: Vec<Range<u64>>,
    /// Where a guest's write ends the VM with [`crate::Error::ReadOnly`].
    pub read_only: Vec<Range<u64>>,
}
