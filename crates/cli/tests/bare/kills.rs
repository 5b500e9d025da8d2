//! `kill -9` of the manager, at every fail point and at random times.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::common::{Home, Vm, refusal, scaled, wrap};
use crate::cpu_limits::{ceiling, cgroup_of};
use crate::{FILLED, assert_clean, filled};

/// The VMM carries this out alone, so a kill never leaves anything to put right.
const REWIND: &str = "restore vm BASE";
/// `BASE` and `OTHER` are snapshots, and `vm` is a clone of `BASE`.
const COMMANDS: [&str; 9] = [
    "clone BASE --name new",
    "clone BASE --name new --restore-mode copy",
    "fork vm --name new",
    "restore vm OTHER",
    REWIND,
    "snapshot save vm saved",
    "hibernate vm",
    "resume vm",
    "rm -f vm",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Finished,
    /// Before it had changed anything, or after its last change.
    KilledHarmlessly,
    /// It left something for `gc` to put right.
    KilledMidway,
}

struct Scene {
    home: Home,
    base: String,
    other: String,
}

impl Scene {
    /// The guest prints without end, so its log shows whether it has run at all.
    fn new() -> Self {
        let home = Home::native();
        let (vm, mut console) = home.boot_probe("--memory 64M --cpu-quota-us 20000");
        console.fill(FILLED, 1).unwrap();
        console.count().unwrap();
        let (base, other) = (vm.save(), vm.save());
        drop((console, vm));
        Self { home, base, other }
    }

    /// Runs `line` under `kill`, and checks all that must hold after.
    fn attempt(
        &self,
        line: &str,
        kill: impl FnOnce(&mut std::process::Command) -> std::process::ExitStatus,
    ) -> Outcome {
        let home = &self.home;
        let vm = home.start_one(&format!("clone {} --name vm --cpu-quota-us 20000", self.base));
        let parent = cgroup_of(&vm).parent().unwrap().to_owned();
        if line.starts_with("resume") {
            home.ok("hibernate vm");
        }
        let mut command =
            home.command(&line.replace("BASE", &self.base).replace("OTHER", &self.other));
        let status = kill(command.stdout(Stdio::null()).stderr(Stdio::null()));
        assert!(status.success() || status.signal() == Some(9), "{line}: {status}");

        let cgroups = || {
            std::fs::read_dir(&parent)
                .into_iter()
                .flatten()
                .map(|e| e.unwrap().path())
                .filter(|p| p.is_dir())
        };
        if cgroups().any(|cgroup| ceiling(&cgroup).is_none()) {
            // Only the newest VMM can be unarmed. Its guest must have said nothing.
            let log =
                || {
                    std::fs::read(home.path.join(format!(
                        "vms/{}/log",
                        if line.contains("new") { "new" } else { "vm" }
                    )))
                };
            let before = log().unwrap_or_default();
            assert!(before.is_empty() || !line.contains("new"), "{line}: the guest ran uncapped");
            std::thread::sleep(Duration::from_millis(20));
            assert_eq!(log().unwrap_or_default(), before, "{line}: the guest is running uncapped");
        }

        let repairs = home.ok("gc");
        assert_eq!(home.ok("gc"), "", "{line}: one gc is enough");
        let vms = home.json("ls --json");
        let running = vms.as_array().unwrap().iter().filter(|vm| !vm["pid"].is_null());
        assert_eq!(cgroups().count(), running.count(), "{line}: {vms}");
        assert!(cgroups().all(|cgroup| ceiling(&cgroup).is_some()));
        self.check_vm(&vm, line);
        if home.names("snapshot ls").contains(&"saved".into()) {
            home.ok("snapshot verify saved");
            home.ok("snapshot rm saved");
        }
        drop((vm, Vm { home, name: "new".into() }));
        assert_clean(home);
        match status.success() {
            true => Outcome::Finished,
            false if repairs.is_empty() => Outcome::KilledHarmlessly,
            false => Outcome::KilledMidway,
        }
    }

    /// Whatever was done to it, the VM's memory is whole and can be saved again.
    fn check_vm(&self, vm: &Vm, line: &str) {
        let home = &self.home;
        if !home.names("ls").contains(&vm.name) {
            return assert!(line.starts_with("rm"));
        }
        match vm.inspect()["state"].as_str().unwrap() {
            "running" => {}
            "hibernated" => _ = home.ok("resume vm"),
            "quarantined" => {
                ["start vm", "resume vm"]
                    .iter()
                    .for_each(|line| home.refuses(line, "a restore died midway"));
                home.ok(&format!("restore vm {}", self.base));
            }
            state => {
                return assert!(state == "stopped" && line.starts_with("rm"), "{line}: {state}");
            }
        }
        let fork = home.start_one("fork vm");
        assert_eq!(fork.console().check(FILLED, 1).unwrap(), 0, "{line}");
    }
}

#[test]
fn a_kill_at_any_fail_point_leaves_nothing_uncapped_and_nothing_that_gc_cannot_mend() {
    let scene = Scene::new();
    for line in COMMANDS {
        let killed_at = |point: &u32| {
            let outcome = scene.attempt(line, |command| {
                command.env("RAMET_FAILPOINT", point.to_string()).status().unwrap()
            });
            outcome != Outcome::Finished
        };
        assert!(
            (0..).take_while(killed_at).count() >= 2,
            "{line} has fail points in a debug build"
        );
    }
}

#[test]
fn nor_does_a_kill_at_a_random_time() {
    const TRIES_PER_HIT: usize = 100;
    let scene = Scene::new();
    let mut random = fastrand::Rng::with_seed(6);
    for line in COMMANDS {
        let mut usual = Duration::ZERO;
        scene.attempt(line, |command| {
            let started = Instant::now();
            let status = command.status().unwrap();
            usual = started.elapsed();
            status
        });
        let kill_at_random = || {
            scene.attempt(line, |command| {
                let mut child = command.spawn().unwrap();
                std::thread::sleep(usual.mul_f64(random.f64()));
                child.kill().unwrap();
                child.wait().unwrap()
            })
        };
        // A kill that comes too early or too late shows nothing, so it is not counted.
        let is_hit = |outcome: &Outcome| match outcome {
            Outcome::KilledMidway => true,
            Outcome::KilledHarmlessly => line == REWIND,
            Outcome::Finished => false,
        };
        let wanted = scaled(2, 25);
        let outcomes = std::iter::repeat_with(kill_at_random).take(wanted * TRIES_PER_HIT);
        let hits = outcomes.filter(is_hit).take(wanted);
        assert_eq!(hits.count(), wanted, "{line}: too few kills came while it was at work");
    }
}

#[test]
fn a_kill_among_several_clones_leaves_all_of_them_or_none() {
    let home = Home::native();
    let line = format!("clone {} -n 3", filled(&home, ""));
    for point in 0.. {
        let status =
            home.command(&line).env("RAMET_FAILPOINT", point.to_string()).output().unwrap().status;
        let names = home.names("ls");
        if status.success() {
            return assert!(names.len() == 3 && point > 10, "{names:?} at point {point}");
        }
        assert!(names.is_empty(), "{names:?} at point {point}");
        home.ok("gc");
        assert_clean(&home);
    }
}

#[test]
fn a_paused_vm_stays_paused_when_its_hibernation_fails_or_is_killed() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe("--memory 64M");
    console.count().unwrap();
    home.ok(&format!("pause {vm}"));
    let hibernate = || home.command(&format!("hibernate {vm}"));
    let assert_paused = || {
        assert_eq!(vm.inspect()["state"], "paused");
        let printed = home.ok(&format!("logs {vm}"));
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(home.ok(&format!("logs {vm}")), printed, "the guest is running");
    };

    let mut strace = std::process::Command::new("strace");
    strace.args(["-o", "/dev/null", "-e", "inject=linkat:error=ENOSPC"]);
    refusal(wrap(&mut strace, &hibernate()), "No space left");
    assert_paused();
    let killed = hibernate().env("RAMET_FAILPOINT", "captured").output().unwrap();
    assert_eq!(killed.status.signal(), Some(9));
    assert_paused();
}
