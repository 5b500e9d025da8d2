//! The states of a VM, and commands that race.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use ramet_manager::{Clones, Ramet, RestoreOptions};
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{BINARY, Home, Vm, eventually, probe_image, refusal, scaled, scratch, stdout};
use crate::{FILLED, assert_clean, filled, proc_file};

#[test]
fn a_paused_guest_makes_no_progress_and_can_be_saved() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe("--memory 64M");
    console.count().unwrap();
    home.ok(&format!("pause {vm}"));
    let said = home.ok(&format!("logs {vm}"));
    home.attach(&format!("run {}", vm.save()));
    assert!(vm.inspect()["state"] == "paused" && home.ok(&format!("logs {vm}")) == said);
    home.ok(&format!("resume {vm}"));
    console.ping().unwrap();
}

#[test]
fn hibernation_ends_the_process_and_keeps_memory_and_identity() {
    let home = Home::native();
    let vm = home.start_one(&format!("clone {} --cpu-weight 77", filled(&home, "")));
    vm.console().poke(5, 9).unwrap();
    let before = vm.inspect();
    home.ok(&format!("hibernate {vm}"));
    assert!(
        vm.inspect()["pid"].is_null() && !Path::new(before["cgroup"].as_str().unwrap()).exists()
    );
    home.refuses(&format!("start {vm}"), "is hibernated; `ramet resume");
    home.ok(&format!("resume {vm}"));
    assert_eq!(vm.console().check(FILLED, 1).unwrap(), 1);
    let after = vm.inspect();
    assert!(after["generation_id"] == before["generation_id"] && after["cpu"] == before["cpu"]);
}

#[test]
fn a_vmm_that_ends_is_noticed_with_the_reason_and_starts_cold() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe("--memory 64M");
    let stopped_because = |why: &str| {
        eventually("the VM has stopped", || vm.inspect()["state"] == "stopped");
        home.refuses(&format!("fork {vm}"), why);
        home.ok(&format!("start {vm}"));
        assert_eq!(vm.console().peek(1).unwrap(), Some(0));
    };
    console.poke(1, 4).unwrap();
    console.off().unwrap();
    assert!(console.child.wait().unwrap().success());
    stopped_because("rebooted");
    let pid = Pid::from_raw(vm.inspect()["pid"].as_i64().unwrap().try_into().unwrap());
    kill_process(pid.unwrap(), Signal::KILL).unwrap();
    stopped_because("was killed");
    home.ok(&format!("stop {vm}"));
    stopped_because("stopped by force");
}

#[test]
fn a_vmm_is_confined_on_every_thread_and_keeps_nothing_of_its_callers() {
    let home = Home::native();
    let mut clone =
        home.command(&format!("clone {} --restore-mode ondemand", filled(&home, "--cpus 2")));
    let stray = std::fs::File::open(probe_image()).unwrap();
    let vm = Vm { home: &home, name: stdout(clone.env("TOKEN", "hunter2").stdin(stray)) };
    vm.console();
    let info = vm.inspect();
    let entries = |folder| {
        std::fs::read_dir(format!("/proc/{}/{folder}", info["pid"]))
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    for thread in entries("task") {
        let status = std::fs::read_to_string(thread.join("status")).unwrap();
        let wanted = ["NoNewPrivs:\t1", "Seccomp:\t2", "CapPrm:\t0000000000000000"];
        assert!(wanted.iter().all(|line| status.contains(line)), "{status}");
    }
    assert!(!proc_file(&vm, "environ").contains("hunter2"));
    let mut layers = 0;
    for fd in entries("fd") {
        let Ok(target) = fd.read_link() else { continue };
        assert!(target != Path::new(probe_image()) && !target.is_dir(), "it holds {target:?}");
        if target.starts_with(home.path.join("snapshots")) && !target.ends_with("ondemand.hint") {
            assert_eq!(fd.symlink_metadata().unwrap().mode() & 0o200, 0, "it can write {target:?}");
            layers += 1;
        }
    }
    assert!(layers > 0);
    assert!(proc_file(&vm, "limits").contains("Max open files            2048"));
    let enforced: Vec<String> = serde_json::from_value(info["confinement"].clone()).unwrap();
    assert!(enforced.contains(&"seccomp".into()));
    let doctor = home.command("doctor").output().unwrap().stdout;
    assert!(String::from_utf8(doctor).unwrap().contains(&enforced.join(", ")));
}

#[test]
fn a_run_leaves_nothing_however_it_ends() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let mut run = home.attach(&format!("run {snapshot}"));
    run.off().unwrap();
    assert!(run.child.wait().unwrap().success());
    drop(home.attach(&format!("run {snapshot}")));
    assert_clean(&home);
    home.attach(&format!("run {snapshot}")).child.kill().unwrap();
    eventually("the VM is gone", || home.names("ls").is_empty());
    assert_clean(&home);
}

#[test]
fn a_program_goes_on_with_the_build_it_started_with_after_the_binary_is_replaced() {
    let home = Home::native();
    let snapshot = filled(&home, "").parse().unwrap();
    let folder = tempfile::tempdir_in(scratch()).unwrap();
    let mut config = home.api().config().clone();
    config.binary = folder.path().join("ramet");
    // A copy that this process wrote could be held open by another test's fork, and not run.
    stdout(Command::new("cp").arg(BINARY).arg(&config.binary));
    let api = Ramet::open(config.clone()).unwrap();
    let clone_and_check = || {
        let clones = api.clone_snapshot(&snapshot, Clones::Count(1), RestoreOptions::default());
        let vm = Vm { home: &home, name: clones.unwrap()[0].name.to_string() };
        assert_eq!(vm.console().check(FILLED, 1).unwrap(), 0);
    };
    std::fs::remove_file(&config.binary).unwrap();
    clone_and_check();
    std::fs::write(&config.binary, "not a program").unwrap();
    clone_and_check();
}

#[test]
fn the_service_in_the_emulated_host_gives_its_version_and_refuses_another() {
    let home = Home::native();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let version = |number: u8| [1, 0, 0, 0, number];
    ours.write_all(&version(99)).unwrap();
    let mut service = home.command("__service");
    refusal(service.arg(&home.path).stdin(OwnedFd::from(theirs)), "speaks version 99");
    drop(service);
    let mut answer = Vec::new();
    ours.read_to_end(&mut answer).unwrap();
    assert_eq!(answer.len(), version(0).len(), "{answer:?}");
}

/// The only reasons for which a racing command may fail: another one came first.
const LOST_A_RACE: [&str; 4] = ["no VM", "no snapshot", "already", "is hibernated"];
const LOST_ITS_VMM: [&str; 3] = ["was killed", "lost the VMM", "is quarantined"];

#[test]
fn fifty_racing_commands_end_in_a_valid_state() {
    const MOST_ROUNDS: usize = 100;
    const VERBS: [&str; 10] = [
        "clone",
        "fork",
        "gc",
        "hibernate",
        "inspect",
        "pause",
        "restore",
        "resume",
        "rm",
        "snapshot",
    ];
    let home = Home::native();
    let base = filled(&home, "");
    let mut random = fastrand::Rng::with_seed(4);
    let mut verbs_that_succeeded = BTreeSet::new();
    for round in 0..MOST_ROUNDS {
        if round >= scaled(2, 20) && verbs_that_succeeded.len() == VERBS.len() {
            break;
        }
        // `rm -f` kills a VMM under the command that is using it. In the other rounds none may die.
        let removes_vms = round % 2 == 1;
        let verbs = ["pause", "resume", "hibernate", if removes_vms { "rm -f" } else { "inspect" }];
        let racers: Vec<_> = (0..50)
            .map(|_| {
                let (vm, other, snapshot) = (random.u8(..3), random.u8(..3), random.u8(..2));
                let line = match random.u8(..14) {
                    0..=2 => format!("clone {base} --name v{vm}"),
                    3 => format!("clone s{snapshot} --name v{vm}"),
                    4 => format!("fork v{other} --name v{vm}"),
                    5 => format!("snapshot save v{vm} s{snapshot} --replace"),
                    6 => format!("snapshot rm s{snapshot}"),
                    7 => format!("restore v{vm} s{snapshot}"),
                    8 => format!("restore v{vm} {base}"),
                    9 => "gc".into(),
                    other => format!("{} v{vm}", verbs[usize::from(other - 10)]),
                };
                let racer =
                    home.command(&line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
                (line, racer.unwrap())
            })
            .collect();
        // All must have ended before any is judged, or a failure would leave their VMs behind.
        let outputs =
            racers.into_iter().map(|(line, racer)| (line, racer.wait_with_output().unwrap()));
        for (line, output) in outputs.collect::<Vec<_>>() {
            if output.status.success() {
                verbs_that_succeeded.insert(line.split(' ').next().unwrap().to_owned());
                continue;
            }
            let said = String::from_utf8_lossy(&output.stderr);
            let lost_the_race = LOST_A_RACE.iter().any(|refusal| said.contains(refusal))
                || removes_vms && LOST_ITS_VMM.iter().any(|refusal| said.contains(refusal));
            assert!(output.status.code() == Some(125) && lost_the_race, "{line}: {said}");
        }
        assert_eq!(home.ok("gc"), "", "no command died");
        for vm in home.names("ls") {
            home.ok(&format!("resume {vm}"));
            assert_eq!(home.attach(&format!("console {vm}")).check(FILLED, 1).unwrap(), 0);
        }
        home.ok(&format!("snapshot verify {}", home.names("snapshot ls").join(" ")));
        // A fork needs a name that is free.
        drop(Vm { home: &home, name: format!("v{}", round % 3) });
    }
    assert_eq!(Vec::from_iter(verbs_that_succeeded), VERBS);
    home.names("ls").iter().for_each(|vm| _ = home.ok(&format!("rm -f {vm}")));
    assert_clean(&home);
}
