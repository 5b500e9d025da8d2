//! The same rewinds for each kind of paging.

use ramet_probe::{Work, expected_digest};

use crate::common::Home;

/// Each episode writes other pages and edits a page table, and must find no trace of the last.
pub fn episodes(home: &Home, count: u64) {
    const PAGES: u64 = 16384;
    let (base, mut console) = home.boot_probe("--memory 128M --cpus 2");
    console.fill(0..PAGES, 1).unwrap();
    [(PAGES, 7), (PAGES + 1, 8)]
        .into_iter()
        .for_each(|(page, seed)| console.poke(page, seed).unwrap());
    console.map_window(PAGES).unwrap();
    let snapshot = base.save();
    drop((console, base));

    let vm = home.start_one(&format!("clone {snapshot}"));
    let (api, mut console, before) = (home.api(), vm.console(), vm.inspect());
    let mut settled = 0;
    for episode in 0..count {
        assert_eq!(console.read_window().unwrap(), 7, "episode {episode}");
        let work = Work { seed: episode, reads: 128, writes: 64, span: PAGES, variant: 0 };
        assert_eq!(console.work(work).unwrap(), expected_digest(work, 1), "episode {episode}");
        console.map_window(PAGES + 1).unwrap();
        assert_eq!(console.read_window().unwrap(), 8);
        let info =
            api.restore(&vm.name.parse().unwrap(), &snapshot.parse().unwrap(), Default::default());
        assert!(info.unwrap().restore.unwrap().rewound);
        if episode == 12 {
            settled = vm.private_bytes();
        }
    }
    assert!(
        vm.private_bytes() < settled + (1 << 20),
        "it grew from {settled} to {}",
        vm.private_bytes()
    );
    assert_eq!(console.check(0..PAGES, 1).unwrap(), 0);
    let after = vm.inspect();
    assert!(after["pid"] == before["pid"] && after["generation_id"] != before["generation_id"]);
}
