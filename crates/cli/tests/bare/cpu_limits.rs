//! CPU limits on this machine's cgroups, whichever version they are.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::common::{Home, Vm, eventually, probe_image, refusal, stdout, wrap};
use crate::{MODES, filled, proc_file};

/// The quota and the burst, or nothing if there is no quota.
pub fn ceiling(cgroup: &Path) -> Option<(u64, u64)> {
    let first_number = |names: [&str; 2]| {
        let text = names.iter().find_map(|name| std::fs::read_to_string(cgroup.join(name)).ok());
        text.unwrap().split_whitespace().next().unwrap().parse().ok()
    };
    first_number(["cpu.max", "cpu.cfs_quota_us"])
        .zip(first_number(["cpu.max.burst", "cpu.cfs_burst_us"]))
}

pub fn cgroup_of(vm: &Vm) -> PathBuf {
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

fn periods_of(cgroup: &Path) -> u64 {
    let stat = std::fs::read_to_string(cgroup.join("cpu.stat")).unwrap();
    stat.lines().find_map(|line| line.strip_prefix("nr_periods ")?.parse().ok()).unwrap()
}

/// Waits until a guest that burns CPU has run for many periods, and has been throttled.
fn await_throttling(vm: &Vm, periods: u64) {
    let cgroup = cgroup_of(vm);
    assert!(ceiling(&cgroup).is_some(), "with no quota, there are no periods to wait for");
    eventually("it has run for many periods", || periods_of(&cgroup) > periods);
    // On a busy host it may be a while before it gets as much as its quota.
    eventually("it is throttled", || vm.inspect()["usage"]["throttled_us"].as_u64().unwrap() > 0);
}

fn cpu_us(vm: &Vm) -> u64 {
    vm.inspect()["usage"]["cpu_us"].as_u64().unwrap()
}

#[test]
fn a_burning_guest_is_throttled_to_its_quota() {
    let home = Home::native();
    let (vm, mut console) =
        home.boot_probe("--memory 64M --cpus 2 --cpu-quota-us 5000 --cpu-period-us 50000");
    console.burn().unwrap();
    await_throttling(&vm, 40);
    let used = cpu_us(&vm);
    // The slack is for clock ticks, and for the VMM's first steps.
    assert!(used < periods_of(&cgroup_of(&vm)) * 5000 + 60_000, "{used}");
}

#[test]
fn a_burning_clone_is_throttled_to_its_own_quota_in_every_mode() {
    let home = Home::native();
    let (source, mut console) = home.boot_probe("--memory 64M --cpus 2");
    console.burn().unwrap();
    let snapshot = source.save();
    drop((console, source));
    let clones = MODES.map(|mode| {
        let limits = "--cpu-quota-us 5000 --cpu-period-us 50000";
        let vm = home.start_one(&format!("clone {snapshot} --restore-mode {mode} {limits}"));
        // Loading the snapshot was not limited, so it is left out.
        let periods_before = periods_of(&cgroup_of(&vm));
        let used_before = cpu_us(&vm);
        (mode, vm, periods_before, used_before)
    });
    for (mode, vm, periods_before, used_before) in clones {
        await_throttling(&vm, periods_before + 40);
        let used = cpu_us(&vm) - used_before;
        let periods = periods_of(&cgroup_of(&vm)) - periods_before;
        assert!(used < periods * 5000 + 60_000, "{mode}: {used} µs in {periods} periods");
    }
}

/// Whether the guest's CPU limit is in force while its VMM is loading.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Quota {
    FromTheStart,
    AfterLoading,
}

/// A command that starts a VMM, and the command that takes `vm` to the state that it needs.
struct Way {
    preparation: Option<&'static str>,
    line: String,
    quota: Quota,
}

/// `vm` is a clone of `base`, and `other` is another snapshot.
struct Scene {
    home: Home,
    base: String,
    other: String,
}

impl Scene {
    fn new() -> Self {
        let home = Home::native();
        let base = filled(&home, "");
        let other = filled(&home, "");
        Self { home, base, other }
    }

    fn ways_to_start(&self) -> Vec<Way> {
        let Self { base, other, .. } = self;
        let way = |preparation, line: &str, quota| Way { preparation, line: line.into(), quota };
        let boot = format!("boot new --bare --memory 64M --kernel {}", probe_image());
        let mut ways = vec![
            way(None, &boot, Quota::FromTheStart),
            way(Some("stop vm"), "start vm", Quota::FromTheStart),
            way(None, "fork vm --name new", Quota::AfterLoading),
            way(None, &format!("restore vm {other}"), Quota::AfterLoading),
            way(Some("hibernate vm"), "resume vm", Quota::AfterLoading),
            way(None, &format!("run {base}"), Quota::AfterLoading),
        ];
        for mode in MODES {
            let clone = format!("clone {base} --name new --restore-mode {mode}");
            ways.push(way(None, &clone, Quota::AfterLoading));
        }
        ways
    }

    /// Gives `test` the command, and the cgroup that holds those of this home's VMs.
    fn attempt<T>(&self, way: &Way, test: impl FnOnce(Command, &Path) -> T) -> T {
        let vm = self.home.start_one(&format!("clone {} --name vm", self.base));
        let _new = Vm { home: &self.home, name: "new".into() };
        let cgroup = cgroup_of(&vm);
        if let Some(line) = way.preparation {
            self.home.ok(line);
        }
        test(self.home.command(&way.line), cgroup.parent().unwrap())
    }
}

/// The cgroups under `parent` that hold a process.
fn cgroups_in_use(parent: &Path) -> Vec<PathBuf> {
    let is_in_use = |cgroup: &PathBuf| {
        std::fs::read(cgroup.join("cgroup.procs")).is_ok_and(|list| !list.is_empty())
    };
    let entries = std::fs::read_dir(parent).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).filter(is_in_use).collect()
}

/// Stops `command` at a fail point, and there counts the cgroups that have no quota.
fn unlimited_at(point: &str, mut command: Command, parent: &Path) -> usize {
    let mut child = command.env("RAMET_STOPPOINT", point).stderr(Stdio::null()).spawn().unwrap();
    let either = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = waitid(WaitId::Pid(Pid::from_child(&child)), either).unwrap().unwrap();
    assert!(status.stopped(), "{command:?} did not come to {point}");
    let cgroups = std::fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
    let unlimited = cgroups.filter(|path| path.is_dir() && ceiling(path).is_none()).count();
    child.kill().and_then(|()| child.wait()).unwrap();
    unlimited
}

#[test]
fn a_boot_is_limited_from_its_start_and_a_restore_once_it_has_loaded() {
    let scene = Scene::new();
    for way in scene.ways_to_start() {
        let while_loading = usize::from(way.quota == Quota::AfterLoading);
        for (point, expected) in
            [("spawned", while_loading), ("loaded", while_loading), ("armed", 0)]
        {
            let unlimited =
                scene.attempt(&way, |command, parent| unlimited_at(point, command, parent));
            assert_eq!(unlimited, expected, "{} at {point}", way.line);
            scene.home.ok("gc");
        }
    }
}

#[test]
fn a_quota_that_cannot_be_written_fails_the_command_and_no_guest_runs() {
    let scene = Scene::new();
    let log = scene.home.path.join("strace.log");
    let strace = || {
        let mut strace = Command::new("strace");
        strace.args(["-y", "-e", "write", "-o"]).arg(&log);
        strace
    };
    let is_quota = |call: &str| call.contains("/cpu.max>") || call.contains("/cpu.cfs_quota_us>");
    // `run` lasts as long as its guest does.
    for way in scene.ways_to_start().iter().filter(|way| !way.line.starts_with("run")) {
        scene.attempt(way, |command, _| stdout(wrap(&mut strace(), &command)));
        let writes_before = std::fs::read_to_string(&log)
            .unwrap()
            .lines()
            .filter(|line| line.starts_with("write("))
            .position(is_quota);
        let fault = format!("inject=write:error=EIO:when={}", writes_before.unwrap() + 1);
        scene.attempt(way, |command, parent| {
            refusal(wrap(strace().args(["-e", &fault]), &command), "/cpu.");
            let calls = std::fs::read_to_string(&log).unwrap();
            assert!(
                calls.lines().any(|call| is_quota(call) && call.contains("INJECTED")),
                "{calls}"
            );
            let is_limited = |cgroup: &PathBuf| ceiling(cgroup).is_some();
            assert!(cgroups_in_use(parent).iter().all(is_limited), "{}", way.line);
        });
    }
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

#[test]
fn gc_leaves_the_cgroups_that_a_new_vmm_is_about_to_enter() {
    let home = Home::native();
    let mut clone = home.command(&format!("clone {} --name vm", filled(&home, "")));
    let mut clone = clone.env("RAMET_STOPPOINT", "provisioned").spawn().unwrap();
    let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    assert!(waitid(WaitId::Pid(Pid::from_child(&clone)), stopped).unwrap().unwrap().stopped());
    home.ok("gc");
    crate::common::signal(&clone, rustix::process::Signal::CONT);
    assert!(clone.wait().unwrap().success());
}
