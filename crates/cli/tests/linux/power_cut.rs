//! What was reported saved is there after the emulated host's power is cut, and all that was
//! written is there after an orderly end.

use std::process::Stdio;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Home, eventually, scaled};

fn supervisor_and_qemu(home: &Home) -> [Pid; 2] {
    let supervisor = home.json("host status --json")["emulator"]["pid"].to_string();
    let children = format!("/proc/{supervisor}/task/{supervisor}/children");
    let qemu = std::fs::read_to_string(children).unwrap();
    [supervisor, qemu].map(|pid| Pid::from_raw(pid.trim().parse().unwrap()).unwrap())
}

fn await_end(home: &Home) {
    eventually("the host is down", || home.json("host status --json")["emulator"].is_null());
}

/// Kills QEMU, and with it all that its kernel had not written.
fn cut_power(home: &Home) {
    let [_, qemu] = supervisor_and_qemu(home);
    kill_process(qemu, Signal::KILL).unwrap();
    await_end(home);
}

#[test]
fn snapshots_and_hibernated_vms_outlast_a_power_cut() {
    let (home, mut random) = (Home::wiped("power-cut", "emulated"), fastrand::Rng::with_seed(9));
    let mark = |vm: &str, text: &str| {
        home.sh(&format!("exec {vm}"), &format!("echo {text} | tee /disk > /dev/shm/memory"));
    };
    let assert_marked = |line: &str, text: &str| {
        assert_eq!(home.sh(line, "cat /disk /dev/shm/memory"), format!("{text}\n{text}"), "{line}");
    };
    let assert_saved = |snapshot: &str| {
        home.ok(&format!("snapshot verify {snapshot}"));
        assert_marked(&format!("run {snapshot}"), snapshot);
    };

    home.ok("boot first builtin --memory 128M");
    mark("first", "base");
    home.ok("snapshot save first base");
    cut_power(&home);
    assert_saved("base");

    home.ok("clone base --name sleeper");
    mark("sleeper", "asleep");
    let started = Instant::now();
    home.ok("hibernate sleeper");
    let usual = started.elapsed();
    cut_power(&home);
    home.ok("resume sleeper");
    assert_marked("exec sleeper", "asleep");

    for round in 0..scaled(2, 24) {
        let [saving, sleeping] = ["saving", "sleeping"].map(|stem| format!("{stem}{round}"));
        for vm in [&saving, &sleeping] {
            home.ok(&format!("clone base --name {vm}"));
            mark(vm, vm);
        }
        let commands =
            [format!("snapshot save {saving} {saving}"), format!("hibernate {sleeping}")].map(
                |line| home.command(&line).stdout(Stdio::null()).stderr(Stdio::null()).spawn(),
            );
        std::thread::sleep(usual.mul_f64(0.2 + 2.5 * random.f64()));
        cut_power(&home);
        let [saved, hibernated] = commands.map(|child| child.unwrap().wait().unwrap().success());

        home.ok("gc");
        let published = home.names("snapshot ls").contains(&saving);
        let state = home.inspect(&sleeping)["state"].take();
        println!(
            "saved: {saved}, published: {published}, hibernated: {hibernated}, state: {state}"
        );
        assert!(published || !saved);
        if published {
            assert_saved(&saving);
        }
        if state == "hibernated" {
            home.ok(&format!("resume {sleeping}"));
            assert_marked(&format!("exec {sleeping}"), &sleeping);
        } else {
            assert!(!hibernated && state == "stopped", "{state}");
        }
        home.ok(&format!("rm -f {saving} {sleeping}"));
    }
    assert_saved("base");
}

#[test]
fn a_planned_end_of_the_host_is_no_power_cut() {
    let home = Home::emulated_apart();
    home.ok("boot running builtin --memory 128M");
    home.ok("fork running --name paused");
    home.ok("fork running --name hibernated");
    home.ok("hibernate hibernated");
    let write = |vm: &str, text: &str| home.sh(&format!("exec {vm}"), &format!("echo {text} > /f"));
    let start_and_read = |vm: &str| {
        assert_eq!(home.inspect(vm)["reason"], "it was asked to stop");
        home.ok(&format!("start {vm}"));
        home.sh(&format!("exec {vm}"), "cat /f")
    };

    write("paused", "stop");
    home.ok("pause paused");
    write("running", "stop");
    home.ok("host stop");
    assert_eq!(start_and_read("paused"), "stop");
    assert_eq!(start_and_read("running"), "stop");
    assert_eq!(home.inspect("hibernated")["state"], "hibernated");

    // A service manager signals every process of the session.
    write("running", "signal");
    for process in supervisor_and_qemu(&home) {
        kill_process(process, Signal::TERM).unwrap();
    }
    await_end(&home);
    assert_eq!(start_and_read("running"), "signal");
}
