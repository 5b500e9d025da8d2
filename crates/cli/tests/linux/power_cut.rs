//! What was reported saved is there after the emulated host's power is cut.

use std::process::Stdio;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Home, eventually, scaled};

/// Kills QEMU, and with it all that its kernel had not written.
fn cut_power(home: &Home) {
    let supervisor = home.json("host status --json")["emulator"]["pid"].take();
    let children = format!("/proc/{supervisor}/task/{supervisor}/children");
    let qemu = std::fs::read_to_string(children).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(qemu).unwrap(), Signal::KILL).unwrap();
    eventually("the host is down", || home.json("host status --json")["emulator"].is_null());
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
