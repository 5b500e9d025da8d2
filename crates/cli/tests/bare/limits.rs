//! Input past a stated limit is refused, with little memory and little time to do it in.

use std::fs::File;
use std::process::Command;

use crate::common::{Home, probe_image, refusal, wrap};
use crate::{assert_clean, files_of, filled};

/// The kernel ends a command that takes more.
fn refuses(command: &Command, cause: &str) {
    let mut capped = Command::new("prlimit");
    refusal(wrap(capped.args(["--data=134217728", "--cpu=5"]), command), cause);
}

#[test]
fn arguments_past_a_limit_are_refused() {
    let home = Home::native();
    let (snapshot, huge) = (filled(&home, ""), home.path.join("huge"));
    File::create(&huge).unwrap().set_len(1 << 40).unwrap();
    let zones: String = (0..17).map(|id| format!(" --memory-zone id=z{id},size=4M")).collect();
    for (line, cause) in [
        ("vm --memory 65G".into(), "64 MiB to 64 GiB"),
        ("vm --cpus 255".into(), "1..=32"),
        (format!("vm {zones}"), "1 to 16 memory zones"),
        ("n".repeat(64), "is not a name"),
        (format!("vm --memory 64M --cmdline {}", "c".repeat(2048)), "under 2048 bytes"),
    ] {
        refuses(home.command(&format!("boot {line} --bare --kernel")).arg(probe_image()), cause);
    }
    refuses(home.command("boot vm --bare --kernel").arg(huge), "limit of 1 GiB");
    let cache = home.path.join("cache");
    for (line, cause) in [
        ("boot vm builtin --disk 5T", "4 TiB"),
        ("run builtin --memory 65G", "64 MiB to 64 GiB"),
        ("run builtin --cpus 33", "--cpus"),
        ("run builtin --cpu-weight 10001", "--cpu-weight"),
        ("run builtin --prefault", "--restore-mode copy"),
    ] {
        refuses(home.command(line).env("RAMET_CACHE", &cache), cause);
    }
    assert!(!cache.exists(), "nothing is fetched for a VM that is refused");
    refuses(&home.command(&format!("clone {snapshot} -n 4000000000")), "from 1 to 4096");
    assert_clean(&home);
}

#[test]
fn an_archive_that_unpacks_past_what_it_declared_is_refused() {
    let home = Home::native();
    let state = std::fs::read(files_of(&home, &filled(&home, "")).remove(0)).unwrap();
    let preface = |length: u64| [&b"RAMETARC\x01\0\0\0"[..], &length.to_le_bytes()].concat();
    let sound = [preface(state.len() as u64), state].concat();
    let data = |pages: u64| [&1u32.to_le_bytes()[..], &[0; 8], &pages.to_le_bytes()].concat();
    // 64 GiB follow each beginning.
    let flood = zstd::encode_all(&vec![1; 4 << 20][..], 1).unwrap().repeat(16 << 10);
    for (beginning, cause) in [
        (preface(u64::MAX), "16 MiB limit"),
        ([sound.clone(), data(1 << 24)].concat(), "out of range"),
        ([sound, data(16384)].concat(), "out of range"),
    ] {
        let archive = home.path.join("archive");
        std::fs::write(
            &archive,
            [zstd::encode_all(&beginning[..], 1).unwrap(), flood.clone()].concat(),
        )
        .unwrap();
        refuses(home.command("snapshot import bomb").arg(archive), cause);
    }
    assert_clean(&home);
}

#[test]
fn the_console_log_stays_small_however_much_a_guest_prints() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe("--memory 64M");
    // As if the guest had been at it for a while.
    let log = home.path.join(format!("vms/{vm}/log"));
    File::options().append(true).open(&log).unwrap().set_len((2 << 20) - 100).unwrap();
    console.count().unwrap();
    while console.next_count().unwrap() < 100 {}
    console.stop().unwrap();
    assert!(log.metadata().unwrap().len() < 3 << 19);
    assert!(home.ok(&format!("logs {vm}")).contains("count 99"));
}
