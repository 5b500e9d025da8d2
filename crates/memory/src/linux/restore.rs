//! Makes RAM from a snapshot's layers, in each of the three modes.

use std::num::NonZero;
use std::sync::{Arc, Mutex};

use ramet_snapshot::{BATCH_PAGES, Chain, Source, bytes_in};
use rustix::mm::Advice;

use super::on_demand;
use super::origin::Origin;
use super::{History, Mapping, WorkingSet};
use crate::{Error, Layout, Plan, Ram, Restore, RestoreMode, Restored, Result, host};

const MAX_COPY_THREADS: usize = 8;

impl Restore {
    pub fn run(self) -> Result<Restored> {
        self.check()?;
        let Self { layout, chain, mode, prefault, hint, .. } = self;
        let (mapping, plan) = match mode {
            RestoreMode::Mmap => {
                let plan = Plan::new(&chain, u64::MAX).ok_or(Error::Scattered)?;
                (map(&layout, &chain, &plan)?, Some(plan))
            }
            RestoreMode::Copy => (copy(&layout, &chain, prefault)?, None),
            RestoreMode::OnDemand => (Mapping::blank(&layout)?, None),
        };
        let ram = Arc::new(Ram::new(mapping, layout));
        let working_set =
            hint.and_then(|file| WorkingSet::open(ram.clone(), chain.clone(), mode, file).ok());
        let pager = (mode == RestoreMode::OnDemand).then(|| {
            let expected = working_set.iter().flat_map(WorkingSet::expected).collect();
            on_demand::pager(&ram, chain.clone(), expected)
        });
        let history = History::with_origin(ram.clone(), plan.map(|plan| Origin::new(chain, plan)))?;
        Ok(Restored { ram, history, pager: pager.transpose()?, working_set })
    }
}

pub(super) fn map(layout: &Layout, chain: &Chain, plan: &Plan) -> Result<Mapping> {
    let (layers, reserve) = (chain.layers(), layout.attributes.reserve);
    let mut mapping = Mapping::reserve(layout.pages(), reserve)?;
    if plan.base {
        mapping.overlay(&(0..layers[0].pages()), Some((layers[0].file(), 0)), reserve)?;
    }
    for extent in &plan.mapped {
        let source = match extent.source {
            Source::Stored { layer, offset } => Some((layers[layer].file(), offset)),
            Source::Zero | Source::Absent => None,
        };
        mapping.overlay(&extent.pages, source, reserve)?;
    }
    mapping.apply_thp(layout.thp);
    for extent in &plan.copied {
        chain.read(extent.pages.start, mapping.bytes_mut(&extent.pages))?;
    }
    Ok(mapping)
}

/// Threads take a huge page at a time, so that no two fault on the same one.
fn copy(layout: &Layout, chain: &Chain, prefault: bool) -> Result<Mapping> {
    let mut mapping = Mapping::blank(layout)?;
    let all = 0..layout.pages();
    let batches = mapping.bytes_mut(&all).chunks_mut(bytes_in(BATCH_PAGES));
    let batches = Mutex::new(ramet_snapshot::batches(all.clone()).zip(batches));
    let take = || batches.lock().expect("no holder panics").next();
    let work = || -> Result<()> {
        while let Some((pages, bytes)) = take() {
            for extent in chain.extents(pages.clone()).filter(|extent| extent.is_stored()) {
                let rest = &mut bytes[bytes_in(extent.pages.start - pages.start)..];
                chain.read(extent.pages.start, &mut rest[..bytes_in(extent.count())])?;
            }
        }
        Ok(())
    };
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    std::thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads.min(MAX_COPY_THREADS)).map(|_| scope.spawn(work)).collect();
        work()?;
        others.into_iter().try_for_each(|other| other.join().expect("copying does not panic"))
    })?;
    if prefault {
        mapping.advise(&all, Advice::LinuxPopulateWrite).map_err(host("prefault memory"))?;
    }
    Ok(mapping)
}
