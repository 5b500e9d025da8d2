//! Supplies a snapshot's pages as the guest first touches them.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ramet_snapshot::{BATCH_PAGES, Chain, PAGE, bytes_in};

use super::userfault::Userfault;
use crate::error::{Error, Result, cannot};
use crate::mapping::Mapping;
use crate::page_set::PageSet;
use crate::ram::Ram;
use crate::restore::Pager;

/// Pages supplied for a fault beside an earlier one. A lone fault gets only its own.
const READAHEAD_PAGES: u64 = 16;
/// Faults come in bursts, and waking this thread for each would take longer than serving it.
const BUSY_POLL_TIME: Duration = Duration::from_micros(100);

/// Whether this user can restore in `ondemand` mode.
pub fn check_userfaultfd() -> Result<()> {
    Userfault::for_missing_pages().map(drop).map_err(Error::Userfaultfd)
}

/// It supplies `expected` whenever no fault is waiting.
pub fn pager(ram: &Ram, chain: Arc<Chain>, mut expected: Vec<Range<u64>>) -> Result<Pager> {
    let layout = ram.layout();
    let mapping = ram.mapping.clone();
    let faults = Userfault::for_missing_pages().map_err(Error::Userfaultfd)?;
    // The kernel would clear a huge page for a fault, and then drop it to ask us.
    mapping.forbid_huge_pages(&mapping.pages());
    let all = mapping.raw_bytes(&(0..layout.pages()));
    faults.report_missing(all).map_err(cannot("register memory with userfaultfd"))?;

    let huge_zones: Vec<_> = layout
        .zone_pages()
        .filter(|(zone, _)| layout.attributes_of(zone).hugepages)
        .map(|(_, pages)| pages)
        .collect();
    if !huge_zones.is_empty() {
        // A hint lists small pages.
        expected.clear();
    }
    let mut handler = FaultHandler {
        faults,
        mapping,
        chain,
        huge_zones,
        served: PageSet::default(),
        buffer: Vec::new(),
    };
    Ok(Box::new(move || {
        let Err(error) = handler.serve(expected.into_iter());
        // Closing the descriptor would let waiting threads go on with zeros.
        std::mem::forget(handler);
        error
    }))
}

struct FaultHandler {
    faults: Userfault,
    mapping: Arc<Mapping>,
    chain: Arc<Chain>,
    /// The zones that hugetlb pages back.
    huge_zones: Vec<Range<u64>>,
    served: PageSet,
    buffer: Vec<u8>,
}

impl FaultHandler {
    fn serve(&mut self, mut expected: impl Iterator<Item = Range<u64>>) -> Result<Infallible> {
        let mut last_fault = Instant::now();
        loop {
            if let Some(address) = self.faults.next_fault().map_err(cannot("read a fault"))? {
                self.answer(self.mapping.page_at(address))?;
                last_fault = Instant::now();
            } else if let Some(pages) = expected.next() {
                self.supply_unserved(pages)?;
            } else if last_fault.elapsed() < BUSY_POLL_TIME {
                std::thread::yield_now();
            } else {
                self.faults.wait().map_err(cannot("wait for a fault"))?;
            }
        }
    }

    fn answer(&mut self, page: u64) -> Result<()> {
        let around = |size: u64| page - page % size..page - page % size + size;
        if self.huge_zones.iter().any(|zone| zone.contains(&page)) {
            // A huge page is filled whole, and there is no shared zero page of that kind.
            self.supply_data(&around(BATCH_PAGES), BATCH_PAGES * PAGE)
        } else if self.served.contains(page) {
            // The balloon took it, or it came in after the fault was raised.
            self.supply_zeros(&around(1))
        } else {
            let dense =
                self.served.contains(page.wrapping_sub(1)) || self.served.contains(page + 1);
            self.supply_unserved(around(if dense { READAHEAD_PAGES } else { 1 }))
        }
    }

    fn supply_unserved(&mut self, pages: Range<u64>) -> Result<()> {
        let unserved = pages.clone().filter(|page| !self.served.contains(*page));
        let unserved: PageSet = unserved.map(|page| page..page + 1).collect();
        let chain = self.chain.clone();
        for extent in unserved.ranges().flat_map(|run| chain.extents(run)) {
            if extent.is_stored() {
                self.supply_data(&extent.pages, PAGE)?;
            } else {
                self.supply_zeros(&extent.pages)?;
            }
        }
        self.served.insert(pages);
        Ok(())
    }

    fn supply_data(&mut self, pages: &Range<u64>, page_size: u64) -> Result<()> {
        self.buffer.resize(bytes_in(pages.end - pages.start), 0);
        self.chain.read(pages.start, &mut self.buffer)?;
        let filled = self.faults.fill(self.mapping.raw_bytes(pages), Some(&self.buffer), page_size);
        filled.map_err(cannot("supply a page"))
    }

    fn supply_zeros(&self, pages: &Range<u64>) -> Result<()> {
        self.faults.fill(self.mapping.raw_bytes(pages), None, PAGE).map_err(cannot("supply a page"))
    }
}
