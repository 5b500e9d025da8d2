//! The parts of `probe` that need no hypervisor.

use std::collections::HashSet;

use ramet_probe::{
    ARENA_START, Command, Duplex, Error, PAGE_LIMIT, Pattern, Probe, Work, address_of, page_at,
};

#[test]
fn page_numbers_skip_the_hole() {
    let last_low = page_at((3 << 30) - 1).unwrap();
    assert_eq!(address_of(0), ARENA_START);
    assert_eq!(address_of(last_low + 1), 4 << 30);
    assert_eq!(page_at(4 << 30), Some(last_low + 1));
    assert_eq!([0, 3 << 30, address_of(PAGE_LIMIT)].map(page_at), [None; 3]);
}

#[test]
fn only_seed_zero_gives_zero_words() {
    assert!(Pattern::new(0, 9).words().all(|word| word == 0));
    assert!((1..200).all(|seed| Pattern::new(seed, seed / 2).words().all(|word| word != 0)));
}

#[test]
fn work_touches_distinct_pages_within_its_span() {
    for (reads, span) in [(1, 1), (100, 100), (90, 100), (20_000, 65_536), (2048, 50_001)] {
        let work = Work { variant: 3, seed: 5, reads, writes: 0, span };
        let pages: HashSet<_> = work.pages().filter(|&page| page < span).collect();
        assert_eq!(pages.len() as u64, reads);
    }
}

#[test]
fn variants_share_four_fifths_of_their_pages_and_seeds_share_few() {
    let pages = |variant, seed| -> HashSet<_> {
        Work { variant, seed, ..Work::default() }.pages().collect()
    };
    assert_eq!((&pages(0, 0) & &pages(1, 0)).len(), 2048 - 2048 / 5);
    assert_eq!((&pages(1, 0) & &pages(2, 0)).len(), 2048 - 2048 / 5);
    assert!((&pages(0, 0) & &pages(0, 1)).len() < 2048 / 10);
}

#[test]
fn commands_print_as_they_were_parsed() {
    let lines = "ping,info,fill 1 2 3,check 1 2 3,sum 1 2,poke 1 2,peek 1,work 1,work 1 2 4 3 5,\
                 map 1,window,timers 1,ticks,scribble 1 2,burn,count,sse 1,status,stop,off";
    for line in lines.split(',') {
        assert_eq!(Command::parse(line.as_bytes()).unwrap().to_string(), line);
    }
}

#[test]
fn bad_commands_are_refused() {
    let past_the_end = format!("peek {PAGE_LIMIT}");
    for line in
        ["", "ping 1", "peek x", "sse 99999999999999999999", "work 0 0 9 1 8", &past_the_end]
    {
        assert!(Command::parse(line.as_bytes()).is_err(), "{line}");
    }
}

#[test]
fn the_client_skips_other_output_and_reports_refusals() {
    let output = b"probe ready\nunt 7\ncount 8\nok 5\nerr no such luck\nok";
    let mut probe = Probe::new(Duplex(&output[..], Vec::new()));
    assert_eq!(probe.peek(3).unwrap(), Some(5));
    assert!(matches!(probe.ping(), Err(Error::Guest(reason)) if reason == "no such luck"));
    assert!(matches!(probe.ping(), Err(Error::Closed)));
    assert_eq!(probe.stream().1, b"peek 3\nping\nping\n");
}
