//! The disk against a plain array of pages.

use std::os::unix::fs::MetadataExt;

use ramet_snapshot::{Layer, LayerWriter, PAGE_SIZE, Placement, bytes_in};

use super::*;

const PAGES: u64 = 200;

fn chain(files: &[File]) -> Chain {
    let open = |file: &File| Layer::open(file.try_clone().unwrap(), "layer".into()).unwrap();
    Chain::new(files.iter().map(open).collect())
}

fn contents(disk: &Disk) -> Vec<u8> {
    let mut all = vec![9; bytes_in(PAGES)];
    disk.read(0, &mut all).unwrap();
    all
}

fn blank_disk() -> Disk {
    Disk::open(Chain::default(), tempfile::tempfile().unwrap(), PAGES, OverlayLifetime::OutlastsVmm)
        .unwrap()
}

/// Adds a layer to `layers`, as a snapshot does.
fn snapshot(disk: &mut Disk, layers: &mut Vec<File>) {
    let mut stream = Vec::new();
    disk.capture(Baseline::LastCapture, &mut stream).unwrap();
    let mut layer = LayerWriter::new(tempfile::tempfile().unwrap(), PAGES, Placement::Packed);
    layer.add_changes(&stream[..], &chain(layers)).unwrap();
    layers.push(layer.finish().unwrap());
}

#[test]
fn flushed_writes_outlive_the_vmm_and_a_rewind_drops_them() {
    let overlay = tempfile::tempfile().unwrap();
    let open = || {
        Disk::open(
            Chain::default(),
            overlay.try_clone().unwrap(),
            PAGES,
            OverlayLifetime::OutlastsVmm,
        )
        .unwrap()
    };
    let firsts = |disk: &Disk| {
        let all = contents(disk);
        [62, 63, 64, 65, 199].map(|page| all[page * PAGE_SIZE])
    };
    let mut disk = open();
    disk.write(63, &[1; 2 * PAGE_SIZE]).unwrap();
    disk.flush().unwrap();
    disk.write(199, &[2; PAGE_SIZE]).unwrap();
    assert_eq!(firsts(&disk), [0, 1, 1, 0, 2]);
    assert_eq!(firsts(&open()), [0, 1, 1, 0, 0]);
    disk.rewind().unwrap();
    assert_eq!([firsts(&disk), firsts(&open())], [[0; 5]; 2]);
}

#[test]
fn any_writes_and_discards_are_what_reads_snapshots_and_a_cold_boot_see() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut layers = Vec::new();
    let mut model = vec![0; bytes_in(PAGES)];
    for _generation in 0..6 {
        let overlay = tempfile::tempfile().unwrap();
        let base = layers.len();
        let open = |layers: &[File]| {
            Disk::open(
                chain(&layers[..base]),
                overlay.try_clone().unwrap(),
                PAGES,
                OverlayLifetime::OutlastsVmm,
            )
            .unwrap()
        };
        let mut disk = open(&layers);
        for step in 1..=24 {
            let first = random.u64(..PAGES);
            let pages = first..PAGES.min(first + random.u64(1..90));
            let bytes = &mut model[bytes_in(pages.start)..bytes_in(pages.end)];
            if random.bool() {
                bytes.fill(random.u8(1..));
                disk.write(first, bytes).unwrap();
            } else {
                bytes.fill(0);
                disk.discard(pages);
            }
            assert!(contents(&disk) == model);
            assert_eq!(disk.written_count, disk.written.len());
            if step % 8 == 0 {
                disk.flush().unwrap();
                assert!(contents(&open(&layers)) == model);
                snapshot(&mut disk, &mut layers);
                let clone = Disk::open(
                    chain(&layers),
                    tempfile::tempfile().unwrap(),
                    PAGES,
                    OverlayLifetime::EndsWithVmm,
                );
                assert!(contents(&clone.unwrap()) == model);
            }
        }
    }
}

#[test]
fn discarded_pages_take_no_room_on_the_host_or_in_a_snapshot() {
    let mut disk = blank_disk();
    disk.write(0, &vec![1; bytes_in(PAGES)]).unwrap();
    disk.discard(1..PAGES);
    assert!(disk.overlay.metadata().unwrap().blocks() * 512 <= 4 * PAGE);
    let mut layers = Vec::new();
    snapshot(&mut disk, &mut layers);
    assert_eq!(chain(&layers).stored_pages(), 1);
}

#[test]
fn at_its_limit_a_disk_takes_only_writes_that_need_no_more_room() {
    let mut disk = blank_disk();
    disk.set_limits(DiskLimits { max_written_bytes: Some(2 * PAGE), reserve_bytes: None });
    disk.write(0, &[1; 2 * PAGE_SIZE]).unwrap();
    assert!(matches!(disk.write(1, &[2; 2 * PAGE_SIZE]), Err(DiskError::NoRoom)));
    disk.write(1, &[2; PAGE_SIZE]).unwrap();
    disk.discard(0..1);
    disk.write(1, &[3; 2 * PAGE_SIZE]).unwrap();
}
