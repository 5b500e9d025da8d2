//! Makes RAM from a snapshot's layers, in each of the three modes.

use std::num::NonZero;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ramet_snapshot::{BATCH_PAGES, Chain, Extent, batches, bytes_in};
use rustix::mm::Advice;

use super::changes::InitialContents;
use super::mapped_snapshot::MappedSnapshot;
use super::on_demand;
use super::rewind::Rewinder;
use super::tracker::RamTracker;
use super::working_set::WorkingSet;
use crate::error::{Result, cannot};
use crate::layout::Layout;
use crate::mapping::Mapping;
use crate::ram::Ram;
use crate::restore::{Pager, Restore};
use crate::restore_mode::RestoreMode;

const MAX_COPY_THREADS: usize = 8;

pub struct Restored {
    pub ram: Arc<Ram>,
    pub tracker: RamTracker,
    pub pager: Option<Pager>,
    pub working_set: Option<WorkingSet>,
}

impl Restore {
    pub fn run(self) -> Result<Restored> {
        self.check()?;
        let Self { layout, chain, mode, prefault, hint, .. } = self;
        let mut initial = InitialContents::default();
        let mut rewinder = None;
        let mapping = match mode {
            RestoreMode::Mmap => {
                let snapshot = MappedSnapshot::new(chain.clone())?;
                let mapping = snapshot.map(&layout)?;
                initial.copied = snapshot.copied_pages().ranges().collect();
                initial.backing = Some(chain.clone());
                rewinder = Some(Rewinder::new(snapshot));
                mapping
            }
            RestoreMode::Copy => {
                let mapping = copy(&layout, &chain)?;
                if prefault {
                    let populated = mapping.advise(&mapping.pages(), Advice::LinuxPopulateWrite);
                    populated.map_err(cannot("prefault memory"))?;
                }
                initial.copied = stored_runs(&chain, mapping.pages()).collect();
                mapping
            }
            RestoreMode::OnDemand => {
                initial.backing = Some(chain.clone());
                Mapping::blank(&layout)?
            }
        };

        let ram = Arc::new(Ram::new(mapping, layout));
        let working_set =
            hint.and_then(|file| WorkingSet::open(ram.clone(), chain.clone(), mode, file).ok());
        let mut pager = None;
        if mode == RestoreMode::OnDemand {
            let expected = working_set.as_ref().map(WorkingSet::expected).unwrap_or_default();
            pager = Some(on_demand::pager(&ram, chain, expected)?);
        }
        let tracker = RamTracker::restored(ram.clone(), initial, rewinder)?;
        Ok(Restored { ram, tracker, pager, working_set })
    }
}

/// Threads take a huge page at a time, so that no two fault on the same one.
fn copy(layout: &Layout, chain: &Chain) -> Result<Mapping> {
    let mut mapping = Mapping::blank(layout)?;
    let all = mapping.pages();
    let destinations = mapping.bytes_mut(&all).chunks_mut(bytes_in(BATCH_PAGES));
    let queue = Mutex::new(batches(all).zip(destinations));
    let next_batch = || queue.lock().expect("no holder panics").next();
    let copy_batches = || -> Result<()> {
        while let Some((batch, bytes)) = next_batch() {
            for run in stored_runs(chain, batch.clone()) {
                let within = bytes_in(run.start - batch.start)..bytes_in(run.end - batch.start);
                chain.read(run.start, &mut bytes[within])?;
            }
        }
        Ok(())
    };
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    std::thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads.min(MAX_COPY_THREADS)).map(|_| scope.spawn(copy_batches)).collect();
        copy_batches()?;
        others.into_iter().try_for_each(|other| other.join().expect("copying does not panic"))
    })?;
    Ok(mapping)
}

fn stored_runs(chain: &Chain, pages: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    chain.extents(pages).filter(Extent::is_stored).map(|extent| extent.pages)
}
