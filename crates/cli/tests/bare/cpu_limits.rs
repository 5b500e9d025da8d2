//! CPU limits on this machine's cgroups, whichever version they are.

use std::path::Path;

use crate::common::{Home, Vm, eventually, refusal, stdout};
use crate::{filled, proc_file};

/// The quota and the burst, or nothing if there is no quota.
pub fn ceiling(cgroup: &Path) -> Option<(u64, u64)> {
    let first_number = |names: [&str; 2]| {
        let text = names.iter().find_map(|name| std::fs::read_to_string(cgroup.join(name)).ok());
        text.unwrap().split_whitespace().next().unwrap().parse().ok()
    };
    first_number(["cpu.max", "cpu.cfs_quota_us"])
        .zip(first_number(["cpu.max.burst", "cpu.cfs_burst_us"]))
}

pub fn cgroup_of(vm: &Vm) -> std::path::PathBuf {
    let info = vm.inspect();
    info["cgroup"]
        .as_str()
        .unwrap_or_else(|| panic!("this test needs cgroups: {}", info["uncapped"]))
        .into()
}

#[test]
fn every_way_to_start_leaves_the_vms_own_ceiling_armed() {
    let home = Home::native();
    let snapshot = filled(&home, "--cpus 2 --cpu-quota-us 90000");
    let plain = home.start_one(&format!("clone {snapshot}"));
    assert_eq!(
        ceiling(&cgroup_of(&plain)),
        Some((200_000, 200_000)),
        "nothing comes from the snapshot"
    );
    let vm = home.start_one(&format!("fork {plain} --cpu-quota-us 60000 --cpu-burst-us 1000"));
    let restore = format!("restore {vm} {snapshot}");
    let [hibernate, resume, stop, start] =
        ["hibernate", "resume", "stop", "start"].map(|verb| format!("{verb} {vm}"));
    for lines in [&[][..], &[&restore], &[&restore], &[&hibernate, &resume], &[&stop, &start]] {
        lines.iter().for_each(|line| _ = home.ok(line));
        let cgroup = cgroup_of(&vm);
        assert_eq!(ceiling(&cgroup), Some((60_000, 1000)), "{lines:?}");
        assert!(proc_file(&vm, "cgroup").contains(cgroup.file_name().unwrap().to_str().unwrap()));
    }
}

#[test]
fn a_burning_guest_is_throttled_to_its_quota() {
    let home = Home::native();
    let (vm, mut console) =
        home.boot_probe("--memory 64M --cpus 2 --cpu-quota-us 5000 --cpu-period-us 50000");
    console.burn().unwrap();
    let stat = cgroup_of(&vm).join("cpu.stat");
    let periods = || {
        let stat = std::fs::read_to_string(&stat).unwrap();
        stat.lines().find_map(|line| line.strip_prefix("nr_periods ")?.parse::<u64>().ok()).unwrap()
    };
    eventually("it has run for many periods", || periods() > 40);
    // On a busy host it may be a while before it gets as much as its quota.
    eventually("it is throttled", || vm.inspect()["usage"]["throttled_us"].as_u64().unwrap() > 0);
    let usage = vm.inspect()["usage"].take();
    // The slack is for clock ticks, and for the VMM's first steps.
    assert!(usage["cpu_us"].as_u64().unwrap() < periods() * 5000 + 60_000, "{usage}");
}

#[test]
fn placement_stays_inside_the_fence_and_holds_it_open() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let fenced = |fence: &str, flags: &str| {
        let mut command = home.command(&format!("clone {snapshot} {flags}"));
        command.env("RAMET_CPU_FENCE", fence);
        command
    };
    let allowed = |vm: &Vm| {
        let status = proc_file(vm, "status");
        status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"))
            .unwrap()
            .trim()
            .to_owned()
    };
    refusal(&mut fenced("0", "--cpuset-cpus 1"), "outside the fence, 0");
    refusal(&mut fenced("0-8000", ""), "outside this host's CPUs");
    let [free, placed] = ["", "--cpuset-cpus 1"]
        .map(|flags| Vm { home: &home, name: stdout(&mut fenced("0-1", flags)) });
    assert_eq!([allowed(&free), allowed(&placed)], ["0-1", "1"]);
    refusal(&mut fenced("0", ""), "cannot shrink to 0 while a VM is placed on 1");
    drop(placed);
    stdout(&mut fenced("0", ""));
    assert_eq!(allowed(&free), "0");
}

#[test]
fn with_no_cgroup_a_limit_is_an_error_and_the_default_is_reported_uncapped() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let without = |line: &str| {
        let mut command = home.command(line);
        command.env("RAMET_CGROUP", &home.path);
        command
    };
    refusal(
        &mut without(&format!("clone {snapshot} --cpu-weight 5")),
        "cannot apply the CPU limits",
    );
    let info = home.inspect(&stdout(&mut without(&format!("clone {snapshot}"))));
    assert!(
        info["cgroup"].is_null() && info["uncapped"].as_str().unwrap().contains("not a cgroup")
    );
    assert!(stdout(&mut without("doctor")).contains("VMs run uncapped"));
}
