//! Snapshots from a hostile author, who makes every checksum match.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::sync::LazyLock;

use ramet_manager::{Config, Name, Ramet};
use ramet_memory::{COPY_BUDGET, MappingPlan};
use ramet_snapshot::{Chain, Layer, PAGE_SIZE};
use rustix::fs::MemfdFlags;
use tempfile::TempDir;

use crate::edit::{edited, sealed, unsealed};

const ARCHIVE: &[u8] = include_bytes!("../../crates/cli/tests/stored/v1/child.ramet");
/// An archive's magic and version, which the length of its state follows.
const PREFACE: usize = 12;

/// The kind, version and body of each section of a state file.
type Entries = Vec<(String, u32, Vec<u8>)>;

/// The sections of a sound snapshot.
static SOUND: LazyLock<Entries> = LazyLock::new(|| {
    let plain = zstd::decode_all(ARCHIVE).unwrap();
    let (length, rest) = plain[PREFACE..].split_first_chunk().unwrap();
    postcard::from_bytes(&unsealed(&rest[..usize::from_le_bytes(*length)])).unwrap()
});

thread_local! {
    static HOME: (TempDir, Ramet) = {
        let (folder, mut config) = (tempfile::tempdir().unwrap(), Config::default());
        config.home = folder.path().into();
        (folder, Ramet::open(config).unwrap())
    };
}

/// A state file whose `snapshot` section has been edited.
fn state(edits: &[u8]) -> Vec<u8> {
    let mut entries = SOUND.clone();
    let (.., body) = entries.iter_mut().find(|(kind, ..)| kind == "snapshot").unwrap();
    *body = edited(std::mem::take(body), edits);
    sealed(&postcard::to_stdvec(&entries).unwrap())
}

fn examine(ramet: &Ramet, name: &Name) {
    if let Ok(info) = ramet.inspect_snapshot(name) {
        assert!(!info.image.unwrap_or_default().contains('\x1b'), "an escape got through");
        let inside = |file: &std::path::PathBuf| file.starts_with(&ramet.config().home);
        assert!(info.files.iter().all(inside), "it names a host path");
    }
}

pub fn manifest(input: &[u8]) {
    HOME.with(|(home, ramet)| {
        let (folder, name) = (home.path().join("snapshots/edited"), "edited".parse().unwrap());
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("manifest"), state(input)).unwrap();
        examine(ramet, &name);
        _ = ramet.verify_snapshot(&name);
    });
}

/// The first half of the input edits the manifest, and the second the pages.
pub fn archive(input: &[u8]) {
    let header = |kind: u32, first: u64, count: u64| {
        [&kind.to_le_bytes()[..], &first.to_le_bytes(), &count.to_le_bytes()].concat()
    };
    let pages = [header(2, 0, 9), header(1, 9, 1), vec![7; PAGE_SIZE], header(0, 0, 0)].concat();
    let (first, second) = input.split_at(input.len() / 2);
    let (state, pages) = (state(first), edited(pages, second));
    let plain = [b"RAMETARC\x01\0\0\0", &state.len().to_le_bytes()[..], &state, &pages].concat();
    let mut archive = Cursor::new(zstd::encode_all(&plain[..], -5).unwrap());
    HOME.with(|(home, ramet)| {
        let name = "imported".parse().unwrap();
        if ramet.import(&name, false, &mut archive).is_ok() {
            examine(ramet, &name);
            ramet.verify_snapshot(&name).expect("what is published is sound");
            ramet.remove_snapshot(&name).unwrap();
        }
        let left = |folder| home.path().join(folder).read_dir().map_or(0, Iterator::count);
        assert_eq!(["tmp", "snapshots"].map(left), [0; 2], "an import left something behind");
    });
}

/// A chain of layers, each with its size, the size of its data, and its runs.
pub fn index(input: &[u8]) {
    let layers = crate::steps::<(u32, u8, Vec<[u32; 3]>)>(input).take(8);
    let chain = Chain::new(layers.filter_map(layer).collect());
    let pages = chain.layers().iter().map(Layer::pages).max().unwrap_or(0);
    let mut next = 0;
    for extent in chain.extents(0..pages) {
        assert!(extent.pages.start == next && !extent.pages.is_empty(), "extents must tile");
        next = extent.pages.end;
        chain.read(next - 1, &mut [0; PAGE_SIZE]).expect("a checked index stays in its file");
    }
    assert!(MappingPlan::new(&chain, COPY_BUDGET).is_none_or(|plan| plan.mapped.len() <= 64));
}

fn layer((pages, slots, runs): (u32, u8, Vec<[u32; 3]>)) -> Option<Layer> {
    let mut tail: Vec<_> = runs.iter().flatten().flat_map(|word| word.to_le_bytes()).collect();
    tail.extend([pages.into(), slots.into(), runs.len() as u64].map(u64::to_le_bytes).concat());
    tail.extend([0; 32]);
    tail.extend([crc32fast::hash(&tail), 1].map(u32::to_le_bytes).concat());
    tail.extend(b"RAMETLAY");
    let mut file = File::from(rustix::fs::memfd_create("layer", MemfdFlags::CLOEXEC).unwrap());
    rustix::fs::seek(&file, rustix::fs::SeekFrom::Start(u64::from(slots) << 12)).unwrap();
    file.write_all(&tail).unwrap();
    Layer::open(file, "layer".into()).ok()
}
