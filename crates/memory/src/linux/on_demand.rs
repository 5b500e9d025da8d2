//! Supplies a snapshot's pages as the guest first touches them.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ramet_snapshot::{BATCH_PAGES, Chain, bytes_in};

use super::Mapping;
use super::userfault::Userfault;
use crate::{Error, PageSet, Pager, Ram, Result, host};

/// Pages supplied for a fault beside an earlier one. A lone fault gets only its own.
const CLUSTER: u64 = 16;
/// Faults come in bursts, and waking this thread for each would take longer than serving it.
const VIGIL: Duration = Duration::from_micros(100);

/// Whether this user can restore in `ondemand` mode.
pub fn check_userfaultfd() -> Result<()> {
    Userfault::for_missing_pages().map(drop).map_err(Error::Userfaultfd)
}

/// It supplies `expected` whenever no fault is waiting.
pub fn pager(ram: &Ram, chain: Arc<Chain>, expected: Vec<Range<u64>>) -> Result<Pager> {
    let (layout, mapping) = (ram.layout(), ram.mapping.clone());
    let faults = Userfault::for_missing_pages().map_err(Error::Userfaultfd)?;
    // The kernel would clear a huge page for a fault, and then drop it to ask us.
    mapping.apply_thp(false);
    let all = mapping.raw_bytes(&(0..layout.pages()));
    faults.report_missing(all).map_err(host("register memory with userfaultfd"))?;

    let huge = layout.zones.iter().any(|zone| layout.attributes_of(zone).hugepages);
    let mut server =
        Server { faults, mapping, chain, huge, served: PageSet::default(), buffer: vec![] };
    Ok(Box::new(move || {
        let Err(error) = server.serve(expected.into_iter().filter(|_| !huge));
        // Closing the descriptor would let waiting threads go on with zeros.
        std::mem::forget(server);
        error
    }))
}

struct Server {
    faults: Userfault,
    mapping: Arc<Mapping>,
    chain: Arc<Chain>,
    /// Huge pages are filled whole, and have no shared zero page.
    huge: bool,
    served: PageSet,
    buffer: Vec<u8>,
}

impl Server {
    fn serve(&mut self, mut expected: impl Iterator<Item = Range<u64>>) -> Result<Infallible> {
        let mut last_fault = Instant::now();
        loop {
            if let Some(address) = self.faults.next_fault().map_err(host("read a fault"))? {
                self.answer(self.mapping.page_at(address))?;
                last_fault = Instant::now();
            } else if let Some(pages) = expected.next() {
                self.supply_unserved(pages)?;
            } else if last_fault.elapsed() < VIGIL {
                std::thread::yield_now();
            } else {
                self.faults.wait().map_err(host("wait for a fault"))?;
            }
        }
    }

    fn answer(&mut self, page: u64) -> Result<()> {
        let around = |size: u64| page - page % size..page - page % size + size;
        if self.huge {
            self.supply(&around(BATCH_PAGES), true)
        } else if self.served.contains(page) {
            // The balloon took it, or it came in after the fault was raised.
            self.supply(&around(1), false)
        } else {
            let dense =
                self.served.contains(page.wrapping_sub(1)) || self.served.contains(page + 1);
            self.supply_unserved(around(if dense { CLUSTER } else { 1 }))
        }
    }

    fn supply_unserved(&mut self, pages: Range<u64>) -> Result<()> {
        let unserved = pages.clone().filter(|page| !self.served.contains(*page));
        let unserved: PageSet = unserved.map(|page| page..page + 1).collect();
        let chain = self.chain.clone();
        for extent in unserved.ranges().flat_map(|run| chain.extents(run)) {
            self.supply(&extent.pages, extent.is_stored())?;
        }
        self.served.insert(pages);
        Ok(())
    }

    fn supply(&mut self, pages: &Range<u64>, stored: bool) -> Result<()> {
        if stored {
            self.buffer.resize(bytes_in(pages.end - pages.start), 0);
            self.chain.read(pages.start, &mut self.buffer)?;
        }
        let data = stored.then_some(&self.buffer[..]);
        self.faults.fill(self.mapping.raw_bytes(pages), data).map_err(host("supply a page"))
    }
}
