//! Captures and rewinds, compared with a full copy of RAM while the host rearranges its pages.
#![expect(unsafe_code, reason = "plays the guest and the host on one mapping")]

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use ramet_snapshot::stream::{Baseline, PageWriter};
use ramet_snapshot::{BATCH_PAGES, Chain, Layer, LayerWriter, PAGE_SIZE, Placement, bytes_in};

use super::pagemap::Pagemap;
use super::restore::Restored;
use super::tracker::RamTracker;
use crate::blocks::block_of;
use crate::layout::Layout;
use crate::plan::MappingPlan;
use crate::ram::Ram;
use crate::restore::Restore;
use crate::restore_mode::RestoreMode;

const RAM_BYTES: u64 = 64 << 20;
/// The part of RAM that the tests use: few enough huge pages that their steps meet.
const USED: u64 = 3 * BATCH_PAGES;
const TMPFS: &str = "/dev/shm";

/// The layers of a snapshot, oldest first.
#[derive(Default)]
struct Snapshot(Vec<File>);

impl Snapshot {
    fn chain(&self) -> Chain {
        let open = |file: &File| Layer::open(file.try_clone().unwrap(), "layer".into()).unwrap();
        Chain::new(self.0.iter().map(open).collect())
    }

    /// This snapshot, with a layer on top that holds the changes in `stream`.
    fn with(&self, folder: &Path, stream: &[u8]) -> Self {
        let placement = if self.0.is_empty() { Placement::InPlace } else { Placement::Packed };
        let file = tempfile::tempfile_in(folder).unwrap();
        let mut writer = LayerWriter::new(file, Layout::plain(RAM_BYTES).pages(), placement);
        writer.add_changes(stream, &self.chain()).unwrap();
        let below = self.0.iter().map(|file| file.try_clone().unwrap());
        Self(below.chain([writer.finish().unwrap()]).collect())
    }

    fn with_contents(&self, folder: &Path, contents: &[u8]) -> Self {
        let mut stream = Vec::new();
        let mut writer = PageWriter::new(&mut stream);
        writer.write(0, contents).unwrap();
        writer.finish().unwrap();
        self.with(folder, &stream)
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; bytes_in(USED)];
        self.chain().read(0, &mut bytes).unwrap();
        bytes
    }

    fn restore(&self, mode: RestoreMode) -> (Arc<Ram>, RamTracker) {
        let layout = Layout::plain(RAM_BYTES);
        let chain = Arc::new(self.chain());
        let captured_pages = layout.pages();
        let restore = Restore { layout, captured_pages, chain, mode, prefault: false, hint: None };
        let Restored { ram, tracker, pager, .. } = restore.run().unwrap();
        if let Some(pager) = pager {
            std::thread::spawn(|| panic!("the pager failed: {}", pager()));
        }
        (ram, tracker)
    }
}

#[expect(clippy::mut_from_ref, reason = "the test is the guest")]
fn bytes_of<'a>(ram: &'a Ram, pages: &Range<u64>) -> &'a mut [u8] {
    // SAFETY: only this thread uses the RAM, and it holds one slice at a time.
    unsafe { &mut *ram.mapping.raw_bytes(pages) }
}

fn some_pages(random: &mut Rng) -> Range<u64> {
    let start = random.u64(..USED);
    let most = [1, 8, 600][random.usize(..3)];
    start..(start + random.u64(1..=most)).min(USED)
}

/// Half of all writes are of zeros, since those are the pages that the host takes away.
fn some_byte(random: &mut Rng) -> u8 {
    if random.bool() { 0 } else { random.u8(1..) }
}

fn in_bytes(pages: &Range<u64>) -> Range<usize> {
    bytes_in(pages.start)..bytes_in(pages.end)
}

/// Does to some pages what a host under memory pressure may do at any moment. The host may refuse.
fn disturb(ram: &Ram, random: &mut Rng, mode: Option<RestoreMode>) {
    let pages = some_pages(random);
    let advise = |pages: &Range<u64>, advice| {
        let bytes = ram.mapping.raw_bytes(pages);
        // SAFETY: no advice that is given here changes what the pages hold.
        unsafe { libc::madvise(bytes.cast(), bytes.len(), advice) };
    };
    match random.u8(..6) {
        // Advice on a part of a huge page splits it.
        0 | 1 => advise(&pages, libc::MADV_COLD),
        2 => advise(&pages, libc::MADV_PAGEOUT),
        3 => advise(&(0..USED), libc::MADV_COLLAPSE),
        4 => migrate(ram, &pages),
        // No kernel drops a page of zeros from anonymous memory yet, but one may.
        _ if matches!(mode, None | Some(RestoreMode::Copy)) => {
            for page in pages.map(|page| page..page + 1) {
                if ramet_snapshot::is_zero(bytes_of(ram, &page)) {
                    advise(&page, libc::MADV_DONTNEED);
                }
            }
        }
        _ => {}
    }
}

/// Moves pages to the last NUMA node. A host with one node leaves them where they are.
fn migrate(ram: &Ram, pages: &Range<u64>) {
    const MPOL_MF_MOVE: i32 = 1 << 1;
    let online = std::fs::read_to_string("/sys/devices/system/node/online").unwrap_or_default();
    let last = online.trim().rsplit(['-', ',']).next().and_then(|node| node.parse().ok());
    let addresses: Vec<_> =
        pages.clone().map(|page| ram.mapping.address(&(page..page + 1))).collect();
    let count = addresses.len();
    let nodes: Vec<i32> = vec![last.unwrap_or(0); count];
    let mut status = vec![0i32; count];
    // SAFETY: the three arrays are `count` long, and moving a page keeps what it holds.
    unsafe {
        let status = status.as_mut_ptr();
        let pages = addresses.as_ptr();
        libc::syscall(libc::SYS_move_pages, 0, count, pages, nodes.as_ptr(), status, MPOL_MF_MOVE);
    }
}

#[track_caller]
fn assert_same_pages(found: &[u8], expected: &[u8], context: &str) {
    let mut pairs = found.chunks(PAGE_SIZE).zip(expected.chunks(PAGE_SIZE));
    let wrong_page = pairs.position(|(found, expected)| found != expected);
    assert_eq!(wrong_page, None, "{context}");
}

/// Runs a VM that was restored in `mode`, or else booted, through random steps.
fn check_against_a_full_copy(mode: Option<RestoreMode>, folder: &Path, seed: u64) {
    let context = format!("mode {mode:?}, seed {seed}, in {}", folder.display());
    let mut random = Rng::with_seed(seed);
    // The test never reads RAM to check a capture, since that would fault every page in.
    let mut expected = vec![0; bytes_in(USED)];
    let mut first = Snapshot::default();
    let (ram, mut tracker) = match mode {
        Some(mode) => {
            for layer in 0..3 {
                for _ in 0..12 {
                    expected[in_bytes(&some_pages(&mut random))].fill(some_byte(&mut random));
                }
                // Often the last layer empties a block, which then becomes anonymous memory.
                if layer == 2 && !seed.is_multiple_of(3) {
                    expected[in_bytes(&block_of(random.u64(..USED)))].fill(0);
                }
                first = first.with_contents(folder, &expected);
            }
            first.restore(mode)
        }
        None => {
            let ram = Arc::new(Ram::blank(Layout::plain(RAM_BYTES)).unwrap());
            (ram.clone(), RamTracker::new(ram).unwrap())
        }
    };

    let mut parent = None;
    let mut baseline = Baseline::Unchanged;
    // As KVM's dirty log has them, once a first rewind has turned it on.
    let mut dirty_log: Option<BTreeSet<u64>> = None;
    for _ in 0..120 {
        match random.u8(..20) {
            0..8 => {
                let pages = some_pages(&mut random);
                let byte = some_byte(&mut random);
                bytes_of(&ram, &pages).fill(byte);
                expected[in_bytes(&pages)].fill(byte);
                if let Some(log) = &mut dirty_log {
                    log.extend(pages);
                }
            }
            8 => {
                let pages = some_pages(&mut random);
                assert_same_pages(bytes_of(&ram, &pages), &expected[in_bytes(&pages)], &context);
            }
            9..16 => disturb(&ram, &mut random, mode),
            16 if tracker.can_rewind() => {
                let written = dirty_log.replace(BTreeSet::new()).filter(|_| seed.is_multiple_of(2));
                // SAFETY: nothing else uses the RAM.
                unsafe { tracker.rewind(written.map(Vec::from_iter)) }.unwrap();
                expected = first.contents();
                parent = None;
                baseline = Baseline::Unchanged;
            }
            _ => {
                let mut stream = Vec::new();
                // SAFETY: nothing else uses the RAM.
                unsafe { tracker.capture(baseline, &mut stream) }.unwrap();
                let captured = parent.as_ref().unwrap_or(&first).with(folder, &stream);
                assert_same_pages(&captured.contents(), &expected, &context);
                baseline =
                    if random.u8(..4) > 0 { Baseline::LastCapture } else { Baseline::Unchanged };
                if baseline == Baseline::LastCapture {
                    parent = Some(captured);
                }
            }
        }
    }
    assert_same_pages(bytes_of(&ram, &(0..USED)), &expected, &context);
}

fn check_seeds(mode: Option<RestoreMode>, folder: impl AsRef<Path>) {
    let seeds = if std::env::var_os("RAMET_TEST_LONG").is_some() { 100 } else { 6 };
    for seed in 0..seeds {
        check_against_a_full_copy(mode, folder.as_ref(), seed);
    }
}

#[test]
fn captures_of_a_booted_vm_are_exact_while_the_host_rearranges_pages() {
    check_seeds(None, TMPFS);
}

#[test]
fn captures_of_a_copied_clone_are_exact_while_the_host_rearranges_pages() {
    check_seeds(Some(RestoreMode::Copy), TMPFS);
}

#[test]
fn captures_of_an_ondemand_clone_are_exact_while_the_host_rearranges_pages() {
    check_seeds(Some(RestoreMode::OnDemand), TMPFS);
}

#[test]
fn captures_and_rewinds_of_a_mapped_clone_are_exact_while_the_host_rearranges_pages() {
    let program = std::env::current_exe().unwrap();
    let on_disk = program.parent().unwrap();
    check_seeds(Some(RestoreMode::Mmap), on_disk);
    check_seeds(Some(RestoreMode::Mmap), TMPFS);
}

#[test]
fn a_snapshot_on_tmpfs_with_more_runs_than_mappings_is_exact_and_does_not_grow() {
    let all = 0..Layout::plain(RAM_BYTES).pages();
    let mut contents = vec![0; bytes_in(all.end)];
    for page in contents.chunks_mut(PAGE_SIZE).step_by(2) {
        page.fill(7);
    }
    let snapshot = Snapshot::default().with_contents(Path::new(TMPFS), &contents);
    let blocks = || snapshot.0[0].metadata().unwrap().blocks();
    let before = blocks();
    let (ram, mut tracker) = snapshot.restore(RestoreMode::Mmap);
    assert_same_pages(bytes_of(&ram, &all), &contents, "restored");
    bytes_of(&ram, &all).fill(1);
    // SAFETY: nothing else uses the RAM.
    unsafe { tracker.rewind(None) }.unwrap();
    assert_same_pages(bytes_of(&ram, &all), &contents, "rewound");
    assert_eq!(blocks(), before);
}

#[test]
fn the_largest_runs_of_zero_blocks_are_anonymous_within_the_bound_on_mappings() {
    let blocks = Layout::plain(RAM_BYTES).pages() / BATCH_PAGES;
    let mut contents = vec![0; bytes_in(blocks * BATCH_PAGES)];
    // One page in every second block, but for the last four.
    for block in (0..blocks - 4).step_by(2) {
        contents[bytes_in(block * BATCH_PAGES + 5)] = 1;
    }
    let base = Snapshot::default().with_contents(Path::new(TMPFS), &contents);
    for run in 0..40 {
        contents[in_bytes(&(10 + run * 10..15 + run * 10))].fill(2);
    }
    let plan = MappingPlan::new(&base.with_contents(Path::new(TMPFS), &contents).chain(), u64::MAX);
    let MappingPlan { mapped, copied, .. } = plan.unwrap();
    let zeros: Vec<_> = mapped.iter().filter(|extent| !extent.is_stored()).collect();
    assert_eq!((zeros.len(), mapped.len(), copied.len()), (12, 31, 21));
    assert_eq!(zeros[11].pages, (blocks - 5) * BATCH_PAGES..blocks * BATCH_PAGES);
}

#[test]
fn rewinds_give_back_the_whole_of_a_zero_block_that_is_no_longer_written() {
    let program = std::env::current_exe().unwrap();
    let snapshot = Snapshot::default().with_contents(program.parent().unwrap(), &[1; PAGE_SIZE]);
    let (ram, mut tracker) = snapshot.restore(RestoreMode::Mmap);
    for episode in 1..=30 {
        // As a huge page does, this brings in the whole block. The dirty log lists only one page.
        let block = block_of(episode * BATCH_PAGES);
        bytes_of(&ram, &block).fill(0);
        bytes_of(&ram, &block)[0] = 1;
        // SAFETY: nothing else uses the RAM.
        unsafe { tracker.rewind(Some(vec![block.start])) }.unwrap();
    }
    let private = Pagemap::open().unwrap().anonymous(&ram.mapping).unwrap().private;
    let pages: u64 = private.iter().map(|run| run.end - run.start).sum();
    assert!(pages <= 9 * BATCH_PAGES, "{pages} pages are private");
}
