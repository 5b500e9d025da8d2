//! The ways to restore RAM, and the check of whether it may be mapped from the snapshot's file.

use std::fmt;
use std::ops::Range;

use ramet_snapshot::PAGE;
use serde::{Deserialize, Serialize};

use crate::layout::Layout;

/// How a snapshot's RAM becomes a VM's. The guest sees the same bytes either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RestoreMode {
    /// Map the file, private and copy-on-write.
    #[default]
    Mmap,
    /// Copy pages in as they are first touched.
    OnDemand,
    /// Copy every stored page in before the guest runs.
    Copy,
}

impl fmt::Display for RestoreMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Mmap => "mmap",
            Self::OnDemand => "ondemand",
            Self::Copy => "copy",
        })
    }
}

/// What a device does to guest memory. Every device declares this; there is no default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceAccess {
    /// It reads, writes and discards through [`crate::Ram`] alone.
    ThroughVmm,
    /// It pins pages, or advises the host on them, behind the VMM's back.
    Direct,
}

/// Why RAM is copied instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fallback {
    #[error("memory zone {0} is shared")]
    Shared(String),
    #[error("memory zone {0} is in huge pages")]
    HugePages(String),
    #[error("memory zone {0} is mergeable (KSM)")]
    Mergeable(String),
    #[error("memory zone {0} is bound to a NUMA node")]
    NumaNode(String),
    #[error("memory zone {0} is reserved")]
    Reserved(String),
    #[error("the range {0:#x?} is not made of whole pages")]
    Unaligned(Range<u64>),
    #[error("the range {0:#x?} is not inside one memory region")]
    SpansRegions(Range<u64>),
    #[error("device {0} pins guest memory, or advises on it")]
    Device(&'static str),
}

/// Only plain private anonymous RAM is mapped. `ranges` are the guest-physical ranges to restore.
pub fn check_mappable(
    layout: &Layout,
    ranges: &[Range<u64>],
    devices: &[(&'static str, DeviceAccess)],
) -> Result<(), Fallback> {
    for zone in &layout.zones {
        let attributes = layout.attributes_of(zone);
        let reason = if attributes.shared {
            Fallback::Shared
        } else if attributes.hugepages {
            Fallback::HugePages
        } else if attributes.mergeable {
            Fallback::Mergeable
        } else if zone.numa_node.is_some() {
            Fallback::NumaNode
        } else if zone.attributes.reserve {
            // Only a zone's own counts: the VM-wide reserve is applied again to the mapped range.
            Fallback::Reserved
        } else {
            continue;
        };
        return Err(reason(zone.id.clone()));
    }
    let regions: Vec<_> = layout.spans().iter().map(|span| span.addresses()).collect();
    for range in ranges {
        if !range.start.is_multiple_of(PAGE) || !range.end.is_multiple_of(PAGE) {
            return Err(Fallback::Unaligned(range.clone()));
        }
        if !regions.iter().any(|region| region.contains(&range.start) && range.end <= region.end) {
            return Err(Fallback::SpansRegions(range.clone()));
        }
    }
    match devices.iter().find(|(_, access)| *access == DeviceAccess::Direct) {
        Some((name, _)) => Err(Fallback::Device(name)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn each_attribute_has_its_verdict() {
        let ram = || "ram".to_owned();
        type Change = fn(&mut Layout);
        let table: [(Change, _); 12] = [
            (|_| {}, Ok(())),
            (|l| l.attributes.reserve = true, Ok(())),
            (|l| l.thp = false, Ok(())),
            (|l| l.capacity = 2 * GIB, Ok(())),
            (|l| l.attributes.shared = true, Err(Fallback::Shared(ram()))),
            (|l| l.attributes.hugepages = true, Err(Fallback::HugePages(ram()))),
            (|l| l.attributes.mergeable = true, Err(Fallback::Mergeable(ram()))),
            (|l| l.zones[0].attributes.shared = true, Err(Fallback::Shared(ram()))),
            (|l| l.zones[0].attributes.hugepages = true, Err(Fallback::HugePages(ram()))),
            (|l| l.zones[0].attributes.mergeable = true, Err(Fallback::Mergeable(ram()))),
            (|l| l.zones[0].attributes.reserve = true, Err(Fallback::Reserved(ram()))),
            (|l| l.zones[0].numa_node = Some(0), Err(Fallback::NumaNode(ram()))),
        ];
        for (change, verdict) in table {
            let mut layout = Layout::plain(GIB);
            change(&mut layout);
            assert_eq!(check_mappable(&layout, &[], &[]), verdict, "{layout:?}");
        }
    }

    #[test]
    fn ranges_must_be_whole_pages_of_one_region() {
        let verdict = |range| check_mappable(&Layout::plain(4 * GIB), &[range], &[]);
        assert_eq!(verdict(4 * GIB..5 * GIB), Ok(()));
        assert_eq!(verdict(0..PAGE + 1), Err(Fallback::Unaligned(0..PAGE + 1)));
        assert_eq!(verdict(0..5 * GIB), Err(Fallback::SpansRegions(0..5 * GIB)));
    }

    #[test]
    fn a_device_with_direct_access_forbids_mapping() {
        let devices = [("disk", DeviceAccess::ThroughVmm), ("vfio", DeviceAccess::Direct)];
        assert_eq!(check_mappable(&Layout::plain(GIB), &[], &devices[..1]), Ok(()));
        assert_eq!(
            check_mappable(&Layout::plain(GIB), &[], &devices),
            Err(Fallback::Device("vfio"))
        );
    }
}
