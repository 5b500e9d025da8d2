//! Layers against a plain array of pages.

use std::fs::File;

use positioned_io::{ReadAt, WriteAt};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ramet_snapshot::stream::PageWriter;
use ramet_snapshot::{Chain, Layer, LayerWriter, PAGE, PAGE_SIZE, Placement, bytes_in};

const PAGES: u64 = 700;

fn open(file: &File) -> ramet_snapshot::Result<Layer> {
    Layer::open(file.try_clone().unwrap(), "the-file".into())
}

fn chain(files: &[File]) -> Chain {
    Chain::new(files.iter().map(|file| open(file).unwrap()).collect())
}

fn contents(chain: &Chain) -> Vec<u8> {
    let mut all = vec![0xee; bytes_in(PAGES)];
    chain.read(0, &mut all).unwrap();
    all
}

fn stream_of(first: u64, memory: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    let mut writer = PageWriter::new(&mut stream);
    writer.write(first, memory).unwrap();
    writer.finish().unwrap();
    stream
}

fn writer(placement: Placement) -> LayerWriter {
    LayerWriter::new(tempfile::tempfile().unwrap(), PAGES, placement)
}

fn layer_over(parent: &[File], memory: &[u8]) -> File {
    let mut layer = writer(if parent.is_empty() { Placement::InPlace } else { Placement::Packed });
    layer.add_changes(&stream_of(0, memory)[..], &chain(parent)).unwrap();
    layer.finish().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_chain_equals_its_history_and_so_does_any_merge_of_it(
        history in prop::collection::vec(
            prop::collection::vec((0..PAGES, 1..300u64, 0..3u8), 0..6), 1..6),
        keep in 0..5usize,
    ) {
        let mut memory = vec![0; bytes_in(PAGES)];
        let mut files = Vec::new();
        for writes in history {
            let before = memory.clone();
            for (page, count, value) in writes {
                memory[bytes_in(page)..bytes_in(PAGES.min(page + count))].fill(value);
            }
            files.push(layer_over(&files, &memory));
            let own = open(files.last().unwrap()).unwrap();
            own.verify().unwrap();
            let pages = memory.chunks(PAGE_SIZE).zip(before.chunks(PAGE_SIZE));
            let changed = pages.filter(|(now, then)| now != then && now[0] != 0).count();
            prop_assert_eq!(own.stored_pages(), changed as u64);
            prop_assert!(contents(&chain(&files)) == memory);
        }

        let mut merged = writer(Placement::Packed);
        merged.add_chain(&chain(&files.split_off(keep.min(files.len())))).unwrap();
        files.push(merged.finish().unwrap());
        prop_assert!(contents(&chain(&files)) == memory);
    }
}

#[test]
fn damage_is_reported_with_the_name_of_the_file() {
    let mut file = layer_over(&[], &[7; 2 * PAGE_SIZE]);
    let length = file.metadata().unwrap().len();
    let mut flip = |at: u64| {
        let mut byte = [0];
        file.read_exact_at(at, &mut byte).unwrap();
        file.write_all_at(at, &[!byte[0]]).unwrap();
        open(&file).and_then(|layer| layer.verify()).map_err(|error| error.to_string())
    };
    for at in (PAGES * PAGE..length).chain([0, 2 * PAGE - 1]) {
        assert!(flip(at).unwrap_err().starts_with("the-file: "), "byte {at}");
        flip(at).unwrap();
    }
    file.set_len(length - 1).unwrap();
    assert!(open(&file).unwrap_err().to_string().contains("cut short"));
}

fn set_byte(file: &File, at: u64) {
    file.try_clone().unwrap().write_all_at(at, &[0x55]).unwrap();
}

#[test]
fn a_damaged_page_fails_its_own_reads_and_is_never_merged() {
    let files = [layer_over(&[], &[7; 3 * PAGE_SIZE])];
    set_byte(&files[0], PAGE + 9);
    let chain = chain(&files);
    let reads = [0, 1, 2].map(|page| chain.read(page, &mut [0; PAGE_SIZE]).is_ok());
    assert_eq!(reads, [true, false, true]);
    let refusal = writer(Placement::Packed).add_chain(&chain).unwrap_err().to_string();
    assert!(refusal.starts_with("the-file: "), "{refusal}");
}

#[test]
fn data_in_a_gap_that_a_mapping_would_show_is_damage() {
    for page in [2, 600, PAGES - 1] {
        let file = layer_over(&[], &[7; 2 * PAGE_SIZE]);
        set_byte(&file, page * PAGE + 1);
        assert!(open(&file).unwrap().verify().is_err(), "page {page}");
    }
}

#[test]
fn a_stream_that_is_cut_off_or_out_of_range_is_refused() {
    let whole = stream_of(0, &[1; PAGE_SIZE]);
    for stream in [&whole[..whole.len() - 1], &stream_of(PAGES - 1, &[1; 2 * PAGE_SIZE])] {
        assert!(writer(Placement::Packed).add_changes(stream, &Chain::default()).is_err());
    }
}
