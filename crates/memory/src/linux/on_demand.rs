//! Supplies a snapshot's pages as the guest first touches them.

use std::ops::Range;
use std::sync::Arc;

use ramet_snapshot::{BATCH_PAGES, Chain, bytes_in};

use super::Mapping;
use super::userfault::Userfault;
use crate::{Error, PageSet, Pager, Ram, Result, host};

/// Pages supplied per fault. Larger clusters save faults, and copy more that is never used.
const CLUSTER: u64 = 4;

/// Whether this user can restore in `ondemand` mode.
pub fn check_userfaultfd() -> Result<()> {
    Userfault::for_missing_pages().map(drop).map_err(Error::Userfaultfd)
}

pub fn pager(ram: &Ram, chain: Arc<Chain>) -> Result<Pager> {
    let (layout, mapping) = (ram.layout(), ram.mapping.clone());
    let faults = Userfault::for_missing_pages().map_err(Error::Userfaultfd)?;
    let all = mapping.raw_bytes(&(0..layout.pages()));
    faults.report_missing(all).map_err(host("register memory with userfaultfd"))?;

    let huge = layout.zones.iter().any(|zone| layout.attributes_of(zone).hugepages);
    let mut server =
        Server { faults, mapping, chain, huge, served: PageSet::default(), buffer: vec![] };
    Ok(Box::new(move || {
        let error = std::iter::repeat_with(|| server.serve_one()).find_map(Result::err);

        // Closing the descriptor would let waiting threads go on with zeros.
        std::mem::forget(server);
        error.expect("the iterator is endless")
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
    fn serve_one(&mut self) -> Result<()> {
        let page =
            self.mapping.page_at(self.faults.next_fault().map_err(host("wait for a fault"))?);
        let size = if self.huge { BATCH_PAGES } else { CLUSTER };
        let cluster = page - page % size..page - page % size + size;

        if self.huge {
            self.supply(&cluster, true)?;
        } else if self.served.contains(page) {
            // The balloon took it, or another thread's fault has just brought it in.
            self.supply(&(page..page + 1), false)?;
        } else {
            for extent in self.chain.clone().extents(cluster.clone()) {
                self.supply(&extent.pages, extent.is_stored())?;
            }
            self.served.insert(cluster.clone());
        }
        self.faults.wake(self.mapping.raw_bytes(&cluster)).map_err(host("wake the guest"))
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
