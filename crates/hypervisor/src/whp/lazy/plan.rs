//! Which ranges of RAM may be registered lazily.

use std::ops::Range;

use ramet_memory::{Layout, Span};
use ramet_snapshot::PAGE;

use super::options::{Options, Registration};

/// Why a range is registered before the guest runs. The first that applies is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Eager {
    #[error("eager registration was asked for")]
    AskedFor,
    #[error("the VM was booted, not restored")]
    Booted,
    #[error("its memory is prefaulted")]
    Prefaulted,
    #[error("its memory is shared")]
    Shared,
    #[error("its memory is pinned")]
    Pinned,
    #[error("the hypervisor itself accesses its memory")]
    HypervisorAccess,
    #[error("its memory is in the eager prefix")]
    LowPrefix,
}

/// Where RAM's contents came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Boot,
    Snapshot,
}

impl Origin {
    pub(crate) fn of<T>(saved: Option<T>) -> Self {
        saved.map_or(Self::Boot, |_| Self::Snapshot)
    }
}

/// RAM that is all registered one way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub span: Span,
    pub writable: bool,
    /// `None` if it is eligible for lazy registration.
    pub eager: Option<Eager>,
}

impl Piece {
    pub fn bytes(&self) -> u64 {
        self.span.addresses().end - self.span.address
    }

    /// Cuts this piece at each of `pages` that is inside it. They are in order.
    pub(crate) fn cut_at(&self, pages: &[u64]) -> Vec<Self> {
        let Range { start, end } = self.span.pages;
        let inside = pages.iter().copied().filter(|page| (start + 1..end).contains(page));
        let address = |page| self.span.address + (page - start) * PAGE;
        let edges: Vec<_> = [start].into_iter().chain(inside).chain([end]).map(address).collect();
        edges.array_windows().map(|[from, to]| self.part(*from..*to)).collect()
    }

    /// The part of this piece that has these addresses.
    pub(super) fn part(&self, addresses: Range<u64>) -> Self {
        let page = |address| self.span.pages.start + (address - self.span.address) / PAGE;
        let pages = page(addresses.start)..page(addresses.end);
        Self { span: Span { pages, address: addresses.start, ..self.span }, ..*self }
    }
}

/// Cuts all of RAM into pieces, in order of address.
pub fn plan(layout: &Layout, origin: Origin, options: &Options) -> Vec<Piece> {
    let touches = |ranges: &[Range<u64>], page: u64| {
        ranges.iter().any(|range| range.start.max(page) < range.end.min(page + PAGE))
    };
    let why_eager = |span: &Span, page: u64| {
        let zone = span.zone.map(|zone| layout.attributes_of(&layout.zones[zone]));
        let zone = zone.unwrap_or_default();
        let rules = [
            (options.registration == Registration::Eager, Eager::AskedFor),
            (origin == Origin::Boot, Eager::Booted),
            (options.prefaulted, Eager::Prefaulted),
            (zone.shared, Eager::Shared),
            (zone.hugepages || touches(&options.pinned, page), Eager::Pinned),
            (touches(&options.hypervisor_accessed, page), Eager::HypervisorAccess),
            (page < options.eager_prefix, Eager::LowPrefix),
        ];
        rules.into_iter().find_map(|(applies, why)| applies.then_some(why))
    };

    let named = [&options.pinned, &options.hypervisor_accessed, &options.read_only];
    let prefix = 0..options.eager_prefix;
    let edges = named.into_iter().flatten().chain([&prefix]).flat_map(|range| {
        [range.start, range.end.saturating_add(PAGE - 1)].map(|edge| edge / PAGE * PAGE)
    });
    let mut edges: Vec<_> = edges.collect();
    edges.sort_unstable();

    let mut pieces = Vec::new();
    for span in layout.spans() {
        let treatment = |page| (!touches(&options.read_only, page), why_eager(&span, page));
        let Range { mut start, end } = span.addresses();
        while start < end {
            let (writable, eager) = treatment(start);
            let mut later = edges.iter().copied().filter(|edge| (start..end).contains(edge));
            let next = later.find(|edge| treatment(*edge) != (writable, eager)).unwrap_or(end);
            pieces.push(Piece { span: span.clone(), writable, eager }.part(start..next));
            start = next;
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use ramet_memory::Attributes;

    use super::*;
    use crate::whp::lazy::Report;

    const MIB: u64 = 1 << 20;

    fn lazy() -> Options {
        Options { registration: Registration::Lazy, ..Options::default() }
    }

    fn only(range: Range<u64>) -> Vec<Range<u64>> {
        Vec::from_iter([range])
    }

    fn outline(pieces: &[Piece]) -> Vec<(Range<u64>, bool, Option<Eager>)> {
        pieces.iter().map(|piece| (piece.span.addresses(), piece.writable, piece.eager)).collect()
    }

    #[test]
    fn restored_and_added_ram_is_eligible_above_the_low_prefix() {
        let layout = Layout { capacity: 4096 * MIB, ..Layout::plain(128 * MIB) };
        let pieces = plan(&layout.grown_to(4096 * MIB).unwrap(), Origin::Snapshot, &lazy());
        let expected = [
            (0..2 * MIB, true, Some(Eager::LowPrefix)),
            (2 * MIB..128 * MIB, true, None),
            (128 * MIB..3072 * MIB, true, None),
            (4096 * MIB..5120 * MIB, true, None),
        ];
        assert_eq!(outline(&pieces), expected);
        assert_eq!(pieces[3].span.pages, 3072 * MIB / PAGE..4096 * MIB / PAGE);
        assert_eq!(Report::of(&pieces).registration, Registration::Lazy);
    }

    #[test]
    fn each_unsupported_configuration_is_eager_in_one_piece_and_says_why() {
        let plain = Layout::plain(64 * MIB);
        let backed = |attributes| Layout { attributes, ..plain.clone() };
        let shared = backed(Attributes { shared: true, ..Attributes::default() });
        let huge = backed(Attributes { hugepages: true, ..Attributes::default() });
        let prefaulted = Options { prefaulted: true, ..lazy() };
        let pinned = Options { pinned: only(0..u64::MAX), ..lazy() };
        let accessed = Options { hypervisor_accessed: only(0..64 * MIB), ..lazy() };
        for (layout, origin, options, why) in [
            (&plain, Origin::Snapshot, Options::default(), None),
            (&plain, Origin::Boot, lazy(), Some(Eager::Booted)),
            (&plain, Origin::Snapshot, prefaulted, Some(Eager::Prefaulted)),
            (&shared, Origin::Snapshot, lazy(), Some(Eager::Shared)),
            (&huge, Origin::Snapshot, lazy(), Some(Eager::Pinned)),
            (&plain, Origin::Snapshot, pinned, Some(Eager::Pinned)),
            (&plain, Origin::Snapshot, accessed, Some(Eager::HypervisorAccess)),
        ] {
            let pieces = plan(layout, origin, &options);
            assert_eq!(outline(&pieces), [(0..64 * MIB, true, why.or(Some(Eager::AskedFor)))]);
            assert_eq!(Report::of(&pieces), Report { fallback: why, ..Report::default() });
        }
    }

    #[test]
    fn the_eager_prefix_is_any_number_of_whole_pages() {
        let plan = |eager_prefix| {
            let options = Options { eager_prefix, ..lazy() };
            outline(&plan(&Layout::plain(64 * MIB), Origin::Snapshot, &options))
        };
        let eager = Some(Eager::LowPrefix);
        assert_eq!(plan(0), [(0..64 * MIB, true, None)]);
        assert_eq!(plan(1), [(0..PAGE, true, eager), (PAGE..64 * MIB, true, None)]);
        assert_eq!(plan(u64::MAX), [(0..64 * MIB, true, eager)]);
    }

    #[test]
    fn a_piece_above_the_hole_is_cut_by_page_number() {
        let piece = plan(&Layout::plain(4096 * MIB), Origin::Boot, &lazy()).remove(1);
        let Range { start, end } = piece.span.pages;
        let parts = piece.cut_at(&[5, start, start + 1, end]);
        let spans: Vec<_> = parts.into_iter().map(|part| part.span.addresses()).collect();
        assert_eq!(spans, [4096 * MIB..4096 * MIB + PAGE, 4096 * MIB + PAGE..5120 * MIB]);
    }

    #[test]
    fn named_ranges_are_cut_out_in_whole_pages() {
        let options = Options {
            hypervisor_accessed: only(8 * MIB + 1..8 * MIB + 2),
            read_only: vec![MIB..4 * MIB - 1, 9 * MIB + 5..9 * MIB + 5],
            ..lazy()
        };
        let expected = [
            (0..MIB, true, Some(Eager::LowPrefix)),
            (MIB..2 * MIB, false, Some(Eager::LowPrefix)),
            (2 * MIB..4 * MIB, false, None),
            (4 * MIB..8 * MIB, true, None),
            (8 * MIB..8 * MIB + PAGE, true, Some(Eager::HypervisorAccess)),
            (8 * MIB + PAGE..64 * MIB, true, None),
        ];
        let pieces = plan(&Layout::plain(64 * MIB), Origin::Snapshot, &options);
        assert_eq!(outline(&pieces), expected);
    }
}
