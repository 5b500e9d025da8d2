//! The three restore modes, the fallback from one to another, and growth.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use rustix::fs::Advice;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::common::{Home, Vm, scaled};
use crate::{FILLED, MODES, files_of, filled, proc_file};

#[test]
fn every_mode_shows_the_snapshot_and_keeps_writes_private() {
    let home = Home::native();
    let snapshot = filled(&home, "--cpus 2");
    for mode in MODES {
        let clones = home.start(&format!("clone {snapshot} -n 2 --strict --restore-mode {mode}"));
        assert_eq!(clones[0].inspect()["restore"]["mode"], mode);
        clones[0].console().fill(100..6000, 2).unwrap();
        let mut other = clones[1].console();
        assert_eq!(
            (other.check(FILLED, 1).unwrap(), other.check(4096..8192, 0).unwrap()),
            (0, 0),
            "{mode}"
        );
    }
    home.ok(&format!("snapshot verify {snapshot}"));
}

#[test]
fn only_copy_takes_memory_up_front() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    for (flags, mib) in
        [("mmap", 0..2), ("ondemand", 0..2), ("copy", 16..32), ("copy --prefault", 64..70)]
    {
        let vm = home.start_one(&format!("clone {snapshot} --restore-mode {flags}"));
        drop(vm.console());
        assert!(mib.contains(&(vm.private_bytes() >> 20)), "{flags}: {}", vm.private_bytes());
    }
    for mode in ["mmap", "ondemand"] {
        home.refuses(
            &format!("clone {snapshot} --prefault --restore-mode {mode}"),
            "--prefault needs",
        );
    }
}

#[test]
fn reads_stay_shared_after_the_page_cache_is_dropped() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let layer = std::fs::File::open(&files_of(&home, &snapshot)[1]).unwrap();
    rustix::fs::fadvise(layer, 0, None, Advice::DontNeed).unwrap();
    let vm = home.start_one(&format!("clone {snapshot}"));
    assert_eq!(vm.console().check(FILLED, 1).unwrap(), 0);
    assert!(vm.private_bytes() < 2 << 20, "{}", vm.private_bytes());
}

#[test]
fn a_fallback_is_reported_and_strict_refuses_it() {
    let home = Home::native();
    for (flags, reason) in [
        ("--shared-memory", "is shared"),
        ("--mergeable", "is mergeable"),
        ("--memory-zone id=a,size=8M --memory-zone id=b,size=56M,reserve=on", "zone b is reserved"),
        ("--memory-zone id=a,size=8M,shared=on --memory-zone id=b,size=56M", "zone a is shared"),
        ("--memory-zone id=a,size=64M,host_numa_node=0", "NUMA node"),
    ] {
        let snapshot = filled(&home, flags);
        home.refuses(&format!("clone {snapshot} --strict"), reason);
        let said =
            home.command(&format!("clone {snapshot} --name copied")).stdout(Stdio::null()).output();
        assert!(String::from_utf8(said.unwrap().stderr).unwrap().contains(reason), "{flags}");
        let restore = home.inspect("copied")["restore"].take();
        assert!(restore["mode"] == "copy" && restore["requested"] == "mmap", "{restore}");
        assert!(restore["fallback"].as_str().unwrap().contains(reason));
        home.attach("console copied").poke(9, 2).unwrap();
        home.ok("snapshot save copied child --replace");
        assert_eq!(
            home.attach("run child --restore-mode ondemand").check(FILLED, 1).unwrap(),
            1,
            "{flags}"
        );
        home.ok("rm -f copied");
    }
}

#[test]
fn the_mapped_range_gets_the_vms_reserve_and_thp_policy() {
    let home = Home::native();
    for (flags, wanted, unwanted) in [
        ("--memory-zone id=a,size=8M --memory-zone id=b,size=56M", ["hg", "nr"], ["nh", "ac"]),
        ("--reserve --thp off", ["nh", "ac"], ["hg", "nr"]),
    ] {
        let vm = home.start_one(&format!("clone {} --strict", filled(&home, flags)));
        let smaps = proc_file(&vm, "smaps");
        let mut after_layer = smaps.lines().skip_while(|line| !line.ends_with(".layer"));
        let found: Vec<_> =
            after_layer.find(|line| line.starts_with("VmFlags")).unwrap().split(' ').collect();
        assert!(wanted.iter().all(|flag| found.contains(flag)), "{flags}: {found:?}");
        assert!(!unwanted.iter().any(|flag| found.contains(flag)), "{flags}: {found:?}");
    }
}

#[test]
fn ondemand_loses_no_write_to_concurrent_faults_or_snapshots() {
    let home = Home::native();
    let (base, mut console) = home.boot_probe("--memory 64M --cpus 4");
    console.scribble(0..8192).unwrap();
    let mut snapshot = base.save();
    drop((console, base));
    for _ in 0..scaled(3, 30) {
        let vm = home.start_one(&format!("clone {snapshot} --restore-mode ondemand"));
        snapshot = vm.save();
        let mut console = vm.console();
        let started = console.status().unwrap().scribbled;
        crate::common::eventually("every page is rewritten", || {
            console.status().unwrap().scribbled > started + 16384
        });
        assert_eq!(console.status().unwrap().scribble_errors, 0);
    }
}

#[test]
fn a_target_that_the_host_cannot_map_is_refused_before_the_old_vm_is_touched() {
    let home = Home::native();
    let snapshot = filled(&home, "--max-memory 8256M");
    let vm = home.start_one(&format!("clone {snapshot}"));
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "ulimit -v 4000000; exec \"$0\" \"$@\"", crate::common::BINARY]);
    limited.args(["restore", &vm.name, &snapshot, "--memory", "8256M"]);
    crate::common::refusal(
        limited.env("RAMET_HOME", &home.path).env("RAMET_HOST", "native"),
        "address space",
    );
    vm.console();
}

#[test]
fn added_memory_is_zero_and_private_and_survives_every_operation() {
    let home = Home::native();
    let snapshot = filled(&home, "--max-memory 4160M");
    // The last is past the hole below 4 GiB.
    let added = [128 << 8, 3000 << 8, 4200 << 8];
    home.refuses(
        &format!("clone {snapshot} --memory 100M"),
        "64 MiB to 4160 MiB in steps of 128 MiB",
    );
    for mode in MODES {
        let vm = home
            .start_one(&format!("clone {snapshot} --memory 4160M --strict --restore-mode {mode}"));
        let mut console = vm.console();
        for page in added {
            assert_eq!(console.peek(page).unwrap(), Some(0));
            console.poke(page, 5).unwrap();
        }
        let (child, fork) = (vm.save(), home.start_one(&format!("fork {vm}")));
        for mut copy in [home.attach(&format!("run {child}")), fork.console()] {
            assert_eq!(added.map(|page| copy.peek(page).unwrap()), [Some(5); 3], "{mode}");
            assert_eq!(copy.check(FILLED, 1).unwrap(), 0);
        }
        home.ok(&format!("restore {vm} {snapshot}"));
        assert_eq!(vm.inspect()["restore"]["rewound"], mode == "mmap");
        drop(console);
        assert_eq!(vm.console().peek(added[2]).unwrap(), Some(0));
    }
}

/// Has the host split each huge page of a 64 MiB guest, as it does when memory runs short.
#[expect(unsafe_code, reason = "rustix has no process_madvise")]
fn split_huge_pages(vm: &Vm) {
    let pid = Pid::from_raw(vm.inspect()["pid"].as_i64().unwrap().try_into().unwrap()).unwrap();
    let process = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    let smaps = proc_file(vm, "smaps");
    let mut area = 0..0;
    for line in smaps.lines() {
        let first_word = line.split(' ').next().unwrap();
        if let Some((start, end)) = first_word.split_once('-') {
            let address = |hex| usize::from_str_radix(hex, 16).unwrap();
            area = address(start)..address(end);
        } else if first_word == "VmFlags:" && line.split(' ').any(|flag| flag == "hg") {
            // Advice on a part of a huge page splits it.
            for address in area.clone().step_by(2 << 20) {
                let page = libc::iovec { iov_base: address as _, iov_len: 4096 };
                let fd = process.as_raw_fd();
                // SAFETY: the kernel only reads `page`, whose address is the other process's.
                let advised = unsafe {
                    libc::syscall(libc::SYS_process_madvise, fd, &page, 1, libc::MADV_COLD, 0)
                };
                assert_eq!(advised, 4096, "{}", std::io::Error::last_os_error());
            }
        }
    }
}

#[test]
fn a_page_that_was_zeroed_is_saved_though_the_host_splits_its_huge_page() {
    let home = Home::native();
    let (booted, mut console) = home.boot_probe("--memory 64M");
    console.fill(512..1024, 7).unwrap();
    drop(console);
    let snapshot = booted.save();
    let clone = |mode| home.start_one(&format!("clone {snapshot} --restore-mode {mode}"));
    for vm in [booted].into_iter().chain(MODES.map(clone)) {
        // The second round is a later capture, which relies on write protection.
        for page in [600, 601] {
            vm.console().poke(page, 0).unwrap();
            split_huge_pages(&vm);
            let mut saved = home.attach(&format!("run {}", vm.save()));
            assert_eq!(saved.peek(page).unwrap(), Some(0), "{}", vm.inspect()["restore"]);
            assert_eq!(saved.peek(page + 1).unwrap(), Some(7));
        }
    }
}

#[test]
fn a_snapshot_on_tmpfs_does_not_grow_when_clones_touch_ram_that_is_zero() {
    let mut home = Home::native();
    std::fs::remove_dir(&home.path).unwrap();
    home.path = tempfile::tempdir_in("/dev/shm").unwrap().keep();
    let snapshot = filled(&home, "");
    let layer = &files_of(&home, &snapshot)[1];
    let before = layer.metadata().unwrap().blocks();
    let zero = FILLED.end..FILLED.end + 4096;

    // The first clone leaves a hint, from which the second brings the same pages in.
    for _ in 0..2 {
        let vm = home.start_one(&format!("clone {snapshot} --strict"));
        let mut console = vm.console();
        assert_eq!(console.check(zero.clone(), 0).unwrap(), 0);
        assert_eq!(console.check(FILLED, 1).unwrap(), 0);
        console.poke(zero.end + 1000, 2).unwrap();
        // The write may have brought in a huge page. The 32 MiB that were read are still shared.
        assert!(vm.private_bytes() < 4 << 20, "{}", vm.private_bytes());
        drop(console);
        home.ok(&format!("restore {vm} {snapshot}"));
        assert_eq!(vm.inspect()["restore"]["rewound"], true);
        assert_eq!(vm.console().peek(zero.end + 1000).unwrap(), Some(0));
    }
    assert_eq!(layer.metadata().unwrap().blocks(), before);
}

#[test]
fn a_clone_keeps_its_own_memory_size_at_a_restore_though_it_was_hibernated() {
    let home = Home::native();
    let snapshot = filled(&home, "--max-memory 576M");
    let vm = home.start_one(&format!("clone {snapshot} --memory 320M"));
    for line in
        [format!("hibernate {vm}"), format!("resume {vm}"), format!("restore {vm} {snapshot}")]
    {
        home.ok(&line);
        assert_eq!(vm.inspect()["memory_bytes"], 320 << 20, "{line}");
    }
}

#[test]
fn fresh_memory_is_not_read_from_the_snapshots_file() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let vm = home.start_one(&format!("clone {snapshot}"));
    let size_of = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        u64::from_str_radix(end, 16).unwrap() - u64::from_str_radix(start, 16).unwrap()
    };
    let maps = proc_file(&vm, "maps");
    let from_file: u64 = maps.lines().filter(|line| line.ends_with(".layer")).map(size_of).sum();
    assert_eq!(from_file, 18 << 20, "{maps}");

    let (fresh, mut console) = (FILLED.end..FILLED.end + 4096, vm.console());
    console.fill(fresh.clone(), 2).unwrap();
    let mut child = home.attach(&format!("run {}", vm.save()));
    assert_eq!(child.check(fresh.clone(), 2).unwrap(), 0);
    home.ok(&format!("restore {vm} {snapshot}"));
    assert_eq!(console.check(fresh, 0).unwrap(), 0);
}
