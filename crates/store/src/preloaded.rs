//! What a template has preloaded into its guest's page cache, and what its clones have missed there.
//!
//! Both are files in the template's folder, and only caches. No other snapshot has them.

use std::fs::File;
use std::io;
use std::ops::Range;

use ramet_core::{Id, Name};
use ramet_memory::PageSet;
use ramet_protocol::disk_reads::{self, MAX_BYTES, MIN_PAGES};
use ramet_snapshot::{PAGE, Section, Sections};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::collection::Collection;
use crate::folder::Folder;
use crate::format::PagesV1;
use crate::layers::{MAX_LAYERS, Pages};
use crate::spec::Spec;

const PRELOADED: &str = "preloaded.hint";
const DISK_READS: &str = "disk-reads.hint";
/// Each round makes one start wait, so this bounds what clones, hostile or not, can cost others.
/// Each also adds a layer. With no more than these none is merged, so a template has all the layers
/// of its earlier editions.
const MAX_ROUNDS: usize = MAX_LAYERS - 1;
const MAX_PAGES: u64 = (1 << 30) / PAGE;
/// About what the guest's kernel takes for itself.
const KERNEL_PAGES: u64 = (64 << 20) / PAGE;
/// A list may name the same pages again and again.
const MAX_PAGES_LOOKED_AT: usize = 4 << 20;

/// The disk pages that a template's guest has read: as it booted, and in each round since.
#[derive(Serialize, Deserialize)]
pub struct Preloaded {
    pages: Vec<Range<u64>>,
    /// The id and the layers that the template had before each round.
    earlier_editions: Vec<(Id, PagesV1)>,
}

impl Section for Preloaded {
    const KIND: &'static str = "preloaded";
    const VERSION: u32 = 1;
}

/// How much of its disk a template may preload.
#[derive(Clone, Copy, Debug)]
pub struct PreloadLimits {
    disk_pages: u64,
    max_pages: u64,
}

impl PreloadLimits {
    /// Half of what the kernel leaves of RAM stays free for the job.
    pub fn of(spec: &Spec) -> Self {
        let available = spec.layout.pages().saturating_sub(KERNEL_PAGES);
        Self { disk_pages: spec.disk_pages(), max_pages: MAX_PAGES.min(available / 2) }
    }
}

impl Preloaded {
    pub fn at_boot(read: Vec<Range<u64>>) -> Self {
        Self { pages: PageSet::from_iter(read).ranges().collect(), earlier_editions: Vec::new() }
    }

    /// In ascending order.
    pub fn pages(&self) -> &[Range<u64>] {
        &self.pages
    }

    pub fn read(template: &Folder) -> ramet_snapshot::Result<Self> {
        Sections::from_bytes(&template.read(PRELOADED, Sections::MAX_BYTES)?)?.get()
    }

    /// Stores this in a template that is about to be published. While it has room for more, it gets
    /// an empty list for its clones.
    pub fn store(&self, template: &Folder, limits: PreloadLimits) -> ramet_snapshot::Result<()> {
        let mut sections = Sections::default();
        sections.put(self);
        template.write_immutable(PRELOADED, &sections.to_bytes()?)?;
        if self.room(limits) >= MIN_PAGES {
            template.writable(DISK_READS, OFlags::empty())?;
        }
        Ok(())
    }

    /// Adds the new pages in `list` for which there is room, the earliest first. If they are too
    /// few to be worth a round, it adds none and returns false. `edition` is the template
    /// as it is before the round.
    pub fn add_round(&mut self, list: &[u8], limits: PreloadLimits, edition: (Id, &Pages)) -> bool {
        let mut all: PageSet = self.pages.iter().cloned().collect();
        let room = self.room(limits);
        let mut added = 0;
        for page in disk_reads::decode(list).flatten().take(MAX_PAGES_LOOKED_AT) {
            if added < room && page < limits.disk_pages && !all.contains(page) {
                all.insert(page..page + 1);
                added += 1;
            }
        }
        if added >= MIN_PAGES {
            self.pages = all.ranges().collect();
            self.earlier_editions.push((edition.0, edition.1.into()));
        }
        added >= MIN_PAGES
    }

    /// The layers that the template had when it had this id.
    pub fn earlier_edition(self, id: Id) -> Option<Pages> {
        self.earlier_editions
            .into_iter()
            .find(|edition| edition.0 == id)
            .map(|found| found.1.into())
    }

    fn room(&self, limits: PreloadLimits) -> u64 {
        let used: u64 = self.pages.iter().map(|run| run.end - run.start).sum();
        if self.earlier_editions.len() < MAX_ROUNDS {
            limits.max_pages.saturating_sub(used)
        } else {
            0
        }
    }
}

/// The list to which a template's clones append the disk pages that they have read.
#[derive(Debug)]
pub struct DiskReads(pub File);

impl DiskReads {
    /// None if this is no template, or one that preloads no more.
    pub fn open(template: &Folder) -> Option<Self> {
        template.appendable(DISK_READS).ok().map(Self)
    }

    /// Whether clones of this snapshot have listed anything. It is quick, for every start asks.
    pub fn are_waiting(snapshots: &Collection, name: &Name) -> bool {
        let list = || snapshots.path.join(name.as_str()).join(DISK_READS).metadata();
        name.is_internal() && list().is_ok_and(|list| list.len() > 0)
    }

    pub fn read(template: &Folder) -> io::Result<Vec<u8>> {
        template.read(DISK_READS, usize::try_from(2 * MAX_BYTES).expect("it is small"))
    }

    /// The template then preloads no more.
    pub fn remove(template: &Folder) -> io::Result<()> {
        template.remove_file(DISK_READS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: PreloadLimits = PreloadLimits { disk_pages: 1 << 20, max_pages: 20_000 };

    fn add(preloaded: &mut Preloaded, runs: &[(u64, u64)]) -> Option<Vec<(u64, u64)>> {
        let list = disk_reads::encode(runs.iter().map(|(start, end)| *start..*end));
        let added = preloaded.add_round(&list, LIMITS, (Id::random(), &Pages::default()));
        added.then(|| preloaded.pages().iter().map(|run| (run.start, run.end)).collect())
    }

    #[test]
    fn a_round_takes_what_is_new_and_what_was_read_first_until_there_is_no_room() {
        let preloaded = &mut Preloaded::at_boot(Vec::new());
        assert_eq!(add(preloaded, &[(100, 700), (0, 200)]), Some(vec![(0, 700)]));
        assert_eq!(add(preloaded, &[(0, 1200)]), None, "only 500 pages are new");
        let large = [(90_000, 100_000), (50_000, 80_000)];
        assert_eq!(
            add(preloaded, &large),
            Some(vec![(0, 700), (50_000, 59_300), (90_000, 100_000)])
        );
        assert_eq!(add(preloaded, &large), None);
    }

    #[test]
    fn hostile_lists_stay_on_the_disk_and_get_a_bounded_number_of_rounds() {
        let preloaded = &mut Preloaded::at_boot(Vec::new());
        let end = LIMITS.disk_pages;
        assert_eq!(add(preloaded, &[(9, 3), (end - 600, u64::MAX)]), Some(vec![(end - 600, end)]));
        let rounds = (0..100).filter_map(|n| add(preloaded, &[(n * 512, (n + 1) * 512)])).count();
        assert_eq!(rounds, 6);
    }
}
