//! Restores on Windows' own file views.

use std::ops::Range;
use std::sync::Arc;

use ramet_snapshot::stream::PageWriter;
use ramet_snapshot::{Chain, Layer, LayerWriter, PAGE, Placement, bytes_in};
use vm_memory::{Bytes, GuestAddress};
use windows_sys::Win32::System::ProcessStatus::{
    PSAPI_WORKING_SET_EX_INFORMATION, QueryWorkingSetEx,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::{GROWTH_STEP, Layout, Ram, Restore, RestoreMode};

const BASE_BYTES: u64 = 64 << 20;
const BASE_PAGES: u64 = BASE_BYTES / PAGE;

/// Runs of pages, each with the byte that fills it.
type Runs = Vec<(Range<u64>, u8)>;

fn layout() -> Layout {
    Layout { added: GROWTH_STEP, capacity: BASE_BYTES + GROWTH_STEP, ..Layout::plain(BASE_BYTES) }
}

/// The base layer is of RAM before it grew, and the others are of RAM after.
fn chain(layers: &[Runs]) -> Arc<Chain> {
    let mut files = Vec::new();
    let open = |files: &[std::fs::File]| {
        let open = |file: &std::fs::File| Layer::open(file.try_clone().unwrap(), "a layer".into());
        Chain::new(files.iter().map(|file| open(file).unwrap()).collect())
    };
    for runs in layers {
        let mut bytes = Vec::new();
        let mut stream = PageWriter::new(&mut bytes);
        for (pages, byte) in runs {
            stream.write(pages.start, &vec![*byte; bytes_in(pages.end - pages.start)]).unwrap();
        }
        stream.finish().unwrap();
        let (pages, placement) = match files.len() {
            0 => (BASE_PAGES, Placement::InPlace),
            _ => (layout().pages(), Placement::Packed),
        };
        let mut writer = LayerWriter::new(tempfile::tempfile().unwrap(), pages, placement);
        writer.add_changes(&bytes[..], &open(&files)).unwrap();
        files.push(writer.finish().unwrap());
    }
    Arc::new(open(&files))
}

fn restore(chain: &Arc<Chain>, mode: RestoreMode, prefault: bool) -> Arc<Ram> {
    let captured_pages = layout().pages();
    let chain = chain.clone();
    Restore { layout: layout(), captured_pages, chain, mode, prefault }.run().unwrap().ram
}

/// The last byte of each page.
fn contents(ram: &Ram) -> Vec<u8> {
    let spans = ram.layout().spans();
    let addresses = spans.iter().flat_map(|span| span.addresses().step_by(bytes_in(1)));
    addresses.map(|at| ram.guest().read_obj(GuestAddress(at + PAGE - 1)).unwrap()).collect()
}

#[test]
fn upper_layers_are_mapped_from_any_page() {
    let across_the_end = BASE_PAGES - 3..BASE_PAGES + 6;
    let upper = vec![(1..2, 2), (3..10, 2), (21..26, 0), (across_the_end.clone(), 2)];
    let ram = restore(&chain(&[vec![(0..100, 1)], upper]), RestoreMode::Mmap, false);
    assert_eq!(ram.host_boundaries(), [3, 10, 21, 26, across_the_end.start, across_the_end.end]);
}

#[test]
fn clones_hold_what_the_chain_does_and_share_no_write() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..4 {
        let mut expected = vec![0; usize::try_from(layout().pages()).unwrap()];
        let mut layers = Vec::new();
        for end in [BASE_PAGES, BASE_PAGES + 900, BASE_PAGES + 900] {
            let mut runs = Runs::new();
            for start in (0..end - 300).step_by(300) {
                let start = start + random.u64(..250);
                let (pages, byte) = (start..start + random.u64(1..50), random.u8(..4));
                for page in pages.clone() {
                    expected[usize::try_from(page).unwrap()] = byte;
                }
                runs.push((pages, byte));
            }
            layers.push(runs);
        }
        let chain = chain(&layers);
        for mode in [RestoreMode::Mmap, RestoreMode::Copy] {
            let [writer, other] = [(); 2].map(|()| restore(&chain, mode, false));
            writer.guest().write_slice(&vec![9; bytes_in(BASE_PAGES)], GuestAddress(0)).unwrap();
            assert!(contents(&other) == expected, "in {mode} mode");
        }
        for layer in chain.layers() {
            layer.verify().unwrap();
        }
    }
}

#[test]
#[expect(unsafe_code, reason = "asks Windows whether a page is resident")]
fn prefault_allocates_the_pages_that_are_zero() {
    let chain = chain(&[vec![(0..100, 1)]]);
    for prefault in [false, true] {
        let ram = restore(&chain, RestoreMode::Copy, prefault);
        let address = ram.host_address(&layout().spans()[1]).cast();
        let mut page =
            PSAPI_WORKING_SET_EX_INFORMATION { VirtualAddress: address, ..Default::default() };
        let size = size_of_val(&page).try_into().unwrap();
        // SAFETY: the call fills in one entry, whose union holds only integers.
        let flags = unsafe {
            assert_ne!(QueryWorkingSetEx(GetCurrentProcess(), (&raw mut page).cast(), size), 0);
            page.VirtualAttributes.Flags
        };
        assert_eq!(flags & 1 == 1, prefault);
    }
}
