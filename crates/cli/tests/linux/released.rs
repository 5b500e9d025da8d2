//! Has each released build store Linux guests, which today's build must then run, fork and save.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use ramet_manager::has_hardware_virtualization;

use crate::common::{Home, Vm, probe_image, scratch, stdout};
use crate::registry::Registry;
use crate::serve::Server;

/// One commit for each released version of the stored formats.
const RELEASED_COMMITS: [&str; 1] = ["775c97c"];
const REPORT: &str = "cat /state /dev/shm/state";

/// Their binaries, built from this repository's own history.
static RELEASED: LazyLock<[PathBuf; 1]> = LazyLock::new(|| RELEASED_COMMITS.map(build));

fn build(commit: &str) -> PathBuf {
    let source = scratch().join(format!("released-{commit}"));
    std::fs::create_dir_all(&source).unwrap();
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut git = Command::new("git");
    stdout(git.current_dir(repository).args(["archive", commit, "-o"]).arg(source.join("all.tar")));
    stdout(Command::new("tar").current_dir(&source).args(["-xf", "all.tar"]));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&source).env("CARGO_TARGET_DIR", source.join("target"));
    stdout(cargo.args(["build", "--locked", "--package=ramet"]));
    source.join("target/debug/ramet")
}

/// Checks that `vm`, a fork of it, and a new snapshot of it each answer `script` with `expected`.
#[track_caller]
fn assert_runs_forks_and_saves(vm: &Vm, script: &str, expected: &str) {
    let home = vm.home;
    assert_eq!(vm.sh(script), expected, "{vm}");
    assert_eq!(home.start_one(&format!("fork {vm}")).sh(script), expected, "a fork of {vm}");
    let snapshot = vm.save();
    home.ok(&format!("snapshot verify {snapshot}"));
    assert_eq!(home.sh(&format!("run {snapshot}"), script), expected, "a snapshot of {vm}");
}

#[test]
#[ignore = "builds the released commits; make test-long runs it"]
fn all_that_a_released_build_stored_of_linux_guests_runs_forks_and_saves() {
    for binary in &*RELEASED {
        let home =
            if has_hardware_virtualization() { Home::native() } else { Home::emulated_apart() };
        let registry = Registry::start();
        let archive = home.path.join("child.ramet");
        let reference = format!("{}/released:child", registry.address);

        let released = |line: &str| home.command_of(binary, line);
        let run = |line: &str| stdout(&mut released(line));
        let mark = |vm: &str, text: &str| {
            let script = format!("echo {text} | tee /state > /dev/shm/state");
            stdout(released(&format!("exec {vm} -- sh -c")).arg(script));
        };
        run("run builtin -- true");
        run("boot stopped builtin --memory 128M");
        for snapshot in ["parent", "child", "grandchild"] {
            mark("stopped", snapshot);
            run(&format!("snapshot save stopped {snapshot}"));
        }
        mark("stopped", "stopped");
        run("stop stopped --timeout 120");
        run("clone child --name sleeper");
        mark("sleeper", "sleeper");
        run("hibernate sleeper");
        stdout(released("snapshot export child").arg(&archive));
        stdout(registry.log_in(&mut released(&format!("snapshot push child {reference}"))));
        let serve = "serve --listen 127.0.0.1:0 --template warm=parent";
        let sandbox =
            stdout(Server::spawn(&home, released(serve)).python().args(["upgraded.py", "before"]));
        if home.is_emulated() {
            run("host stop");
        }

        assert_eq!(home.json("image ls --json")[0]["name"], "builtin");
        let freed = home.ok("gc");
        assert!(freed.contains("is for another kernel or agent"), "{freed}");
        assert_eq!(home.ok("gc"), "");
        assert_eq!(home.sh("run builtin", "echo works"), "works");

        stdout(home.command("snapshot import imported").arg(&archive));
        stdout(&mut registry.ramet_in(&home, &format!("snapshot pull pulled {reference}")));
        for (snapshot, text) in [
            ("parent", "parent"),
            ("grandchild", "grandchild"),
            ("imported", "child"),
            ("pulled", "child"),
        ] {
            home.ok(&format!("snapshot verify {snapshot}"));
            let vm = home.start_one(&format!("clone {snapshot}"));
            assert_runs_forks_and_saves(&vm, REPORT, &format!("{text}\n{text}"));
        }
        for mode in ["copy", "ondemand"] {
            assert_eq!(
                home.sh(&format!("run child --restore-mode {mode}"), REPORT),
                "child\nchild"
            );
        }
        let vm = |name: &str| Vm { home: &home, name: name.into() };
        home.ok("resume sleeper");
        assert_runs_forks_and_saves(&vm("sleeper"), REPORT, "sleeper\nsleeper");
        home.ok("start stopped");
        assert_runs_forks_and_saves(&vm("stopped"), "cat /state", "stopped");
        stdout(Server::spawn(&home, home.command(serve)).python().args([
            "upgraded.py",
            "after",
            &sandbox,
        ]));
    }
}

#[test]
#[ignore = "builds the released commits; make test-long runs it"]
fn a_vm_that_a_released_build_left_running_goes_on() {
    const PAGES: std::ops::Range<u64> = 0..64;
    for binary in &*RELEASED {
        let home = Home::native();
        stdout(home.command_of(binary, "boot vm --bare --memory 64M --kernel").arg(probe_image()));
        let vm = Vm { home: &home, name: "vm".into() };
        let assert_filled = |vm: &Vm| assert_eq!(vm.console().check(PAGES, 1).unwrap(), 0, "{vm}");
        vm.console().fill(PAGES, 1).unwrap();
        let pid = vm.inspect()["pid"].take();

        home.ok("pause vm");
        home.ok("resume vm");
        assert_filled(&home.start_one("fork vm"));
        assert_filled(&home.start_one(&format!("clone {}", vm.save())));
        assert_eq!(vm.inspect()["pid"], pid);
        home.ok("hibernate vm");
        home.ok("resume vm");
        assert_filled(&vm);
    }
}
