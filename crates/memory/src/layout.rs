//! How much RAM a VM has, what backs it, and where the guest finds it.

use std::ops::Range;

use ramet_snapshot::PAGE;
use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
/// Guest-physical addresses that are kept for devices.
pub const MMIO_HOLE: Range<u64> = 3 << 30..4 << 30;
/// RAM grows by the unit in which Linux brings it online.
pub const GROWTH_STEP: u64 = 128 * MIB;
const SIZES: std::ops::RangeInclusive<u64> = 64 * MIB..=64 << 30;
/// Sizes are whole huge pages.
const ALIGNMENT: u64 = 2 * MIB;
const MAX_ZONES: usize = 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("memory must be a multiple of 2 MiB from 64 MiB to 64 GiB, not {}", size(*.0))]
    Size(u64),
    #[error("a VM has 1 to {MAX_ZONES} memory zones, each a multiple of 2 MiB with its own id")]
    Zones,
    #[error("the maximum memory must be the memory plus a multiple of 128 MiB, and at most 64 GiB")]
    Capacity,
    #[error("shared or huge-page memory cannot be mergeable")]
    Unmergeable,
    #[error("this CPU has {0} physical address bits, which do not reach that much memory")]
    Reach(u8),
    #[error(
        "cannot restore with {} of memory: this snapshot takes {} to {} in steps of 128 MiB \
         (the top is the maximum memory that its VM booted with)",
        size(*.target), size(*.least), size(*.most)
    )]
    Target { target: u64, least: u64, most: u64 },
}

fn size(bytes: u64) -> String {
    if bytes.is_multiple_of(MIB) {
        format!("{} MiB", bytes / MIB)
    } else {
        format!("{bytes} bytes")
    }
}

/// What backs some RAM. The default is plain private anonymous memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub shared: bool,
    pub hugepages: bool,
    pub mergeable: bool,
    /// Counted against the host's commit limit from the start.
    pub reserve: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Zone {
    pub id: String,
    pub bytes: u64,
    pub attributes: Attributes,
    pub numa_node: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The RAM that the VM booted with.
    pub zones: Vec<Zone>,
    /// Applies to every zone, on top of its own.
    pub attributes: Attributes,
    pub thp: bool,
    /// Bytes that restores have added since.
    pub added: u64,
    /// The most that RAM can grow to.
    pub capacity: u64,
}

/// RAM that is contiguous for the guest, and backed one way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub pages: Range<u64>,
    pub address: u64,
    /// Its index in [`Layout::zones`], or `None` for added RAM.
    pub zone: Option<usize>,
}

impl Span {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + (self.pages.end - self.pages.start) * PAGE
    }

    /// Where the guest finds those of `pages` that are in this span.
    pub fn addresses_of(&self, pages: &Range<u64>) -> Option<Range<u64>> {
        let start = pages.start.max(self.pages.start);
        let end = pages.end.min(self.pages.end);
        let address = |page| self.address + (page - self.pages.start) * PAGE;
        (start < end).then(|| address(start)..address(end))
    }
}

impl Layout {
    /// Plain RAM that cannot grow.
    pub fn plain(bytes: u64) -> Self {
        let attributes = Attributes::default();
        let zones = vec![Zone { id: "ram".into(), bytes, attributes, numa_node: None }];
        Self { zones, attributes, thp: true, added: 0, capacity: bytes }
    }

    /// The other methods assume that this has passed.
    pub fn check(&self) -> Result<(), LayoutError> {
        let boot = self.zones.iter().fold(0, |sum: u64, zone| sum.saturating_add(zone.bytes));
        if !SIZES.contains(&boot) || !boot.is_multiple_of(ALIGNMENT) {
            return Err(LayoutError::Size(boot));
        }
        let unique = |zone: &Zone| self.zones.iter().filter(|z| z.id == zone.id).count() == 1;
        let whole = |zone: &Zone| zone.bytes > 0 && zone.bytes.is_multiple_of(ALIGNMENT);
        if self.zones.len() > MAX_ZONES || !self.zones.iter().all(|z| unique(z) && whole(z)) {
            return Err(LayoutError::Zones);
        }
        let mut attributes = self.zones.iter().map(|zone| self.attributes_of(zone));
        if attributes.any(|a| a.mergeable && (a.shared || a.hugepages)) {
            return Err(LayoutError::Unmergeable);
        }
        let in_steps = |bytes: u64| bytes.is_multiple_of(GROWTH_STEP);
        let room = self.capacity.checked_sub(boot).filter(|_| SIZES.contains(&self.capacity));
        if !room.is_some_and(|room| in_steps(room) && in_steps(self.added) && self.added <= room) {
            return Err(LayoutError::Capacity);
        }
        Ok(())
    }

    pub fn boot_bytes(&self) -> u64 {
        self.zones.iter().map(|zone| zone.bytes).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.boot_bytes() + self.added
    }

    pub fn pages(&self) -> u64 {
        self.bytes() / PAGE
    }

    pub fn attributes_of(&self, zone: &Zone) -> Attributes {
        let all = self.attributes;
        let own = zone.attributes;
        Attributes {
            shared: all.shared || own.shared,
            hugepages: all.hugepages || own.hugepages,
            mergeable: all.mergeable || own.mergeable,
            reserve: all.reserve || own.reserve,
        }
    }

    /// Takes all of RAM out of KSM.
    pub fn unmerge(&mut self) {
        self.attributes.mergeable = false;
        for zone in &mut self.zones {
            zone.attributes.mergeable = false;
        }
    }

    /// The layout of a clone that is to have `target` bytes.
    pub fn grown_to(&self, target: u64) -> Result<Self, LayoutError> {
        let least = self.bytes();
        let most = self.capacity;
        if !(least..=most).contains(&target) || !(target - least).is_multiple_of(GROWTH_STEP) {
            return Err(LayoutError::Target { target, least, most });
        }
        Ok(Self { added: target - self.boot_bytes(), ..self.clone() })
    }

    /// The guest-physical addresses of each step by which RAM has grown, or still can.
    pub fn growth_steps(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let first = self.boot_bytes().next_multiple_of(GROWTH_STEP);
        (0..(self.capacity - self.boot_bytes()) / GROWTH_STEP).map(move |step| {
            let address = around_hole(first + step * GROWTH_STEP);
            address..address + GROWTH_STEP
        })
    }

    /// Whether a CPU with this many physical address bits reaches all that RAM can grow to.
    pub fn check_reach(&self, bits: u8) -> Result<(), LayoutError> {
        let ends = self.spans().into_iter().map(|span| span.addresses()).chain(self.growth_steps());
        let last = ends.map(|range| range.end - 1).max().unwrap_or(0);
        if last.checked_shr(bits.into()).unwrap_or(0) == 0 {
            Ok(())
        } else {
            Err(LayoutError::Reach(bits))
        }
    }

    /// The pages of each zone.
    pub fn zone_pages(&self) -> impl Iterator<Item = (&Zone, Range<u64>)> {
        self.zones.iter().scan(0, |next, zone| {
            let start = std::mem::replace(next, *next + zone.bytes / PAGE);
            Some((zone, start..*next))
        })
    }

    pub fn spans(&self) -> Vec<Span> {
        let boot = self.boot_bytes();
        let zones = self.zone_pages().enumerate();
        let zones = zones.map(|(index, (_, pages))| (Some(index), pages.start * PAGE, pages));
        let added = (None, boot.next_multiple_of(GROWTH_STEP), boot / PAGE..self.pages());

        let mut spans = Vec::new();
        for (zone, position, pages) in zones.chain([added]) {
            let below =
                pages.end.min(pages.start + MMIO_HOLE.start.saturating_sub(position) / PAGE);
            for part in [pages.start..below, below..pages.end] {
                let address = around_hole(position + (part.start - pages.start) * PAGE);
                if !part.is_empty() {
                    spans.push(Span { pages: part, address, zone });
                }
            }
        }
        spans
    }
}

fn around_hole(position: u64) -> u64 {
    if position < MMIO_HOLE.start { position } else { position + (MMIO_HOLE.end - MMIO_HOLE.start) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mib(layout: &Layout) -> Vec<(u64, u64)> {
        let addresses = layout.spans().into_iter().map(|span| span.addresses());
        addresses.map(|range| (range.start / MIB, range.end / MIB)).collect()
    }

    #[test]
    fn ram_goes_around_the_hole() {
        assert_eq!(mib(&Layout::plain(3072 * MIB)), [(0, 3072)]);
        assert_eq!(mib(&Layout::plain(4096 * MIB)), [(0, 3072), (4096, 5120)]);
    }

    #[test]
    fn added_ram_starts_on_a_step_and_may_straddle_the_hole() {
        let small = Layout { capacity: 4296 * MIB, ..Layout::plain(200 * MIB) };
        let grown = small.grown_to(4296 * MIB).unwrap();
        grown.check().unwrap();
        assert_eq!(mib(&grown), [(0, 200), (256, 3072), (4096, 5376)]);
        assert_eq!(small.growth_steps().last(), Some(5248 * MIB..5376 * MIB));
    }

    #[test]
    fn a_bad_target_is_refused_with_the_allowed_range() {
        let layout = Layout { capacity: 1024 * MIB, ..Layout::plain(256 * MIB) };
        for target in [128 * MIB, 300 * MIB, 1152 * MIB, u64::MAX] {
            let refusal = layout.grown_to(target).unwrap_err().to_string();
            assert!(refusal.contains("256 MiB to 1024 MiB"), "{refusal}");
        }
    }

    #[test]
    fn capacity_must_be_within_the_cpus_reach() {
        let up_to =
            |gib: u64| Layout { capacity: gib << 30, ..Layout::plain(128 * MIB) }.check_reach(36);
        assert_eq!([up_to(63), up_to(64)], [Ok(()), Err(LayoutError::Reach(36))]);
    }

    #[test]
    fn absurd_layouts_are_refused() {
        for bytes in [0, 62 * MIB, 65 * MIB, 65 << 30, u64::MAX] {
            assert_eq!(Layout::plain(bytes).check(), Err(LayoutError::Size(bytes)));
        }
        let plain = Layout::plain(128 * MIB);
        let twins = Layout { zones: [&plain.zones[..]; 2].concat(), ..plain.clone() };
        assert_eq!(twins.check(), Err(LayoutError::Zones));
        for (capacity, added) in [(64 * MIB, 0), (200 * MIB, 0), (128 * MIB, GROWTH_STEP)] {
            let layout = Layout { capacity, added, ..plain.clone() };
            assert_eq!(layout.check(), Err(LayoutError::Capacity));
        }
    }
}
