//! Brings in the pages that a clone is expected to touch, and learns which those are.
//!
//! A clone that finds no [`Hint`] runs without, and leaves one. A clone that finds one that does
//! not fit what it did clears it. So the hint follows the job that a snapshot is used for.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ramet_snapshot::{Chain, PAGE_SIZE};
use rustix::mm::Advice;

use super::pagemap::Pagemap;
use super::userfault::Userfault;
use crate::blocks::zero_blocks;
use crate::hint::{Footprint, Hint, MAX_COPIED, Touched};
use crate::page_set::PageSet;
use crate::ram::Ram;
use crate::restore_mode::RestoreMode;

/// Pages that are brought in between two looks at anything else.
const PAGES_PER_STEP: u64 = 16;
/// One in this many of a hint's pages is looked at, to judge it.
const SAMPLING: u8 = 8;

#[derive(Debug)]
pub struct WorkingSet {
    ram: Arc<Ram>,
    chain: Arc<Chain>,
    file: File,
    pagemap: Pagemap,
    hint: Option<Hint>,
    /// What is still to be brought in.
    due: VecDeque<(Range<u64>, Advice)>,
    /// For a clone that learns, what it had touched once it was awake.
    waking: PageSet,
    /// Keeps fault-around off while this clone learns.
    _exact_faults: Option<Userfault>,
}

impl WorkingSet {
    /// `file` holds the hint for this snapshot and `mode`, or anything else.
    pub fn open(
        ram: Arc<Ram>,
        chain: Arc<Chain>,
        mode: RestoreMode,
        file: File,
    ) -> io::Result<Self> {
        let mut bytes = Vec::with_capacity(16 << 10);
        (&file).take(Hint::MAX_BYTES as u64).read_to_end(&mut bytes)?;
        let hint = Hint::parse(&bytes, ram.layout().pages());
        let mut due = VecDeque::new();
        let mut exact_faults = None;
        if mode == RestoreMode::Mmap {
            match &hint {
                Some(hint) => due.extend(steps(&hint.later)),
                None => exact_faults = disable_fault_around(&ram).ok(),
            }
        }
        Ok(Self {
            ram,
            chain,
            file,
            pagemap: Pagemap::open()?,
            hint,
            due,
            waking: PageSet::default(),
            _exact_faults: exact_faults,
        })
    }

    /// For a pager, which copies all that it supplies.
    pub fn expected(&self) -> Vec<Range<u64>> {
        let all = self.hint.iter().flat_map(|hint| steps(&hint.waking).chain(steps(&hint.later)));
        let within_limit = all.scan(MAX_COPIED, |left, (pages, _)| {
            *left = left.checked_sub(pages.end - pages.start)?;
            Some(pages)
        });
        within_limit.collect()
    }

    /// Brings in what the guest needs to wake, and returns the guest-physical addresses of that.
    pub fn populate_waking(&self) -> Vec<Range<u64>> {
        for (pages, advice) in self.hint.iter().flat_map(|hint| steps(&hint.waking)) {
            _ = self.ram.mapping.advise(&pages, advice);
        }
        self.addresses(|hint| &hint.waking)
    }

    pub fn has_more(&self) -> bool {
        !self.due.is_empty()
    }

    /// Brings in a little of the rest, beside a running guest. What fails, the guest's fault will
    /// report. Once all of it is in, returns its guest-physical addresses.
    pub fn populate_more(&mut self) -> Option<Vec<Range<u64>>> {
        let mut done = 0;
        while done < PAGES_PER_STEP
            && let Some((pages, advice)) = self.due.pop_front()
        {
            _ = self.ram.mapping.advise(&pages, advice);
            done += pages.end - pages.start;
        }
        self.due.is_empty().then(|| self.addresses(|hint| &hint.later))
    }

    /// The guest has confirmed that it is awake.
    pub fn note_awake(&mut self) {
        if self.hint.is_none() {
            self.waking = self.pagemap.mapped(&self.ram.mapping).unwrap_or_default();
        }
    }

    /// Leaves a hint for later clones, or clears the one that did not fit.
    pub fn review(self) -> io::Result<()> {
        let private = PageSet::from_iter(self.pagemap.anonymous(&self.ram.mapping)?.private);
        if let Some(hint) = &self.hint {
            let fits = hint.footprint.fits(self.footprint(hint, &private));
            return if fits { Ok(()) } else { self.file.set_len(0) };
        }
        let hint = Hint::new(&self.touched_one_by_one()?, &self.waking, &private);
        let bytes = Hint { footprint: self.footprint(&hint, &private), ..hint }.to_bytes();
        // Two that write at once fail the checksum, and the next clone learns again.
        self.file.write_all_at(&bytes, 0)?;
        self.file.set_len(bytes.len() as u64)
    }

    /// Leaves out the zero blocks that came in whole. Each took one fault, and would use up an
    /// eighth of what a hint may copy.
    fn touched_one_by_one(&self) -> io::Result<PageSet> {
        let mut touched = self.pagemap.mapped(&self.ram.mapping)?;
        let whole: Vec<_> =
            touched.ranges().flat_map(|run| zero_blocks(&self.chain, run)).collect();
        for blocks in whole {
            touched.remove(blocks);
        }
        Ok(touched)
    }

    fn addresses(&self, stage: fn(&Hint) -> &Touched) -> Vec<Range<u64>> {
        let pages: PageSet =
            self.hint.iter().map(stage).flat_map(steps).map(|step| step.0).collect();
        let spans = self.ram.layout().spans();
        let in_spans =
            |pages: Range<u64>| spans.iter().filter_map(move |span| span.addresses_of(&pages));
        pages.ranges().flat_map(in_spans).collect()
    }

    fn footprint(&self, hint: &Hint, private: &PageSet) -> Footprint {
        let sample = hint.written().step_by(SAMPLING.into());
        let changed = sample.filter(|page| private.contains(*page) && self.has_changed(*page));
        Footprint { private: private.len(), changed: changed.count() as u64 * u64::from(SAMPLING) }
    }

    fn has_changed(&self, page: u64) -> bool {
        let mut before = [0; PAGE_SIZE];
        self.chain.read(page, &mut before).is_ok() && self.ram.page(page) != before
    }
}

/// While RAM is registered with the result, a fault maps its own page and none of the neighbours.
fn disable_fault_around(ram: &Ram) -> io::Result<Userfault> {
    let userfault = Userfault::for_write_tracking()?;
    userfault.track_writes(ram.mapping.raw_bytes(&ram.mapping.pages()))?;
    Ok(userfault)
}

/// Writes go first, since one would break up a huge page that a read had mapped.
fn steps(touched: &Touched) -> impl Iterator<Item = (Range<u64>, Advice)> {
    let writes = touched.written.iter().map(|pages| (pages.clone(), Advice::LinuxPopulateWrite));
    writes.chain(touched.read.iter().map(|pages| (pages.clone(), Advice::LinuxPopulateRead)))
}
