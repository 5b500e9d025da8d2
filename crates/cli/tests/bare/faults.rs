//! A full disk, an I/O error, too few descriptors and a killed VMM, at each step of a command.

use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::common::{Console, Home, Vm, stdout, wrap};
use crate::registry::Registry;

const PAGES: std::ops::Range<u64> = 0..64;
/// strace makes each use of these calls fail in turn.
const FAILURES: [(&str, &str); 10] = [
    ("mkdir", "ENOSPC"),
    ("write", "ENOSPC"),
    ("pwrite64", "ENOSPC"),
    ("linkat", "ENOSPC"),
    ("renameat2", "ENOSPC"),
    ("bind", "ENOSPC"),
    ("read", "EIO"),
    ("pread64", "EIO"),
    ("fsync", "EIO"),
    ("unlinkat", "EIO"),
];

/// VM `vm` is a clone of snapshot `base`. The command makes a snapshot or a VM that is named `new`.
struct Scene<'a> {
    home: &'a Home,
    command: Command,
    source: Option<(Console, Vm<'a>)>,
    base_sum: u64,
    attempts: u64,
}

impl<'a> Scene<'a> {
    fn new(home: &'a Home, command: Command) -> Self {
        let (vm, mut console) = home.boot_probe("--memory 64M");
        console.fill(PAGES, 1).unwrap();
        home.ok(&format!("snapshot save {vm} base"));
        Self { home, command, source: None, base_sum: console.sum(PAGES).unwrap(), attempts: 0 }
    }

    fn play(&mut self) {
        let log = self.home.path.join("strace.log");
        let mut refusals = 0;
        for (call, error) in FAILURES {
            for nth in 1.. {
                let mut strace = Command::new("strace");
                strace.arg("-o").arg(&log).args(["-e", call, "-e"]);
                strace.arg(format!("inject={call}:error={error}:when={nth}"));
                refusals += u32::from(!self.attempt(strace, |all| all.output().unwrap()));
                if !std::fs::read_to_string(&log).unwrap().contains("INJECTED") {
                    break;
                }
            }
        }
        assert!(refusals > 10, "only {refusals} faults were noticed");

        let enough = (4..100).find(|most| {
            let mut prlimit = Command::new("prlimit");
            prlimit.arg(format!("--nofile={most}"));
            self.attempt(prlimit, |all| all.output().unwrap())
        });
        assert!(enough.is_some_and(|most| most > 4), "{enough:?} descriptors are enough");
    }

    /// Stops the command at each of its steps in turn, and there kills the VMM of `victim`.
    fn kill_vmm_of(&mut self, victim: &str) {
        let (home, mut killed, mut stopped) = (self.home, 0, true);
        for point in 0.. {
            let mut env = Command::new("env");
            env.arg(format!("RAMET_STOPPOINT={point}"));
            self.attempt(env, |all| {
                let child = all.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
                let pid = Pid::from_child(&child);
                let either = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                stopped = waitid(WaitId::Pid(pid), either).unwrap().unwrap().stopped();
                let vmm = home.api().inspect(&victim.parse().unwrap()).ok().and_then(|vm| vm.pid);
                if let Some(vmm) = vmm.filter(|_| stopped) {
                    kill_process(Pid::from_raw(vmm.cast_signed()).unwrap(), Signal::KILL).unwrap();
                    crate::common::eventually("it is dead", || {
                        home.inspect(victim)["pid"].is_null()
                    });
                    killed += 1;
                }
                kill_process(pid, Signal::CONT).unwrap();
                child.wait_with_output().unwrap()
            });
            if !stopped {
                return assert!(killed >= 3, "{victim} was killed {killed} times");
            }
            if victim == "vm" {
                self.source = None;
            }
        }
    }

    /// Runs the command under `wrapper`, checks all that must hold, and returns whether it succeeded.
    fn attempt(&mut self, mut wrapper: Command, run: impl FnOnce(&mut Command) -> Output) -> bool {
        let home = self.home;
        let (console, _) = self.source.get_or_insert_with(|| {
            let vm = home.start_one("clone base --name vm");
            (vm.console(), vm)
        });
        // A failed capture must not make the next one forget this.
        self.attempts += 1;
        console.poke(self.attempts % PAGES.end, self.attempts).unwrap();
        let source_sum = console.sum(PAGES).unwrap();

        let Output { status, stderr, .. } = run(wrap(&mut wrapper, &self.command));
        let (what, said) =
            (wrapper.get_args().collect::<Vec<_>>(), String::from_utf8_lossy(&stderr));
        let refused = status.code() == Some(125) && said.contains("ramet: ");
        let never_began = said.contains("while loading shared libraries");
        assert!(status.success() || refused || never_began, "{what:?}: {status}: {said}");

        let (api, new) = (home.api(), "new".parse().unwrap());
        let expected = if what.contains(&"vm".as_ref()) { source_sum } else { self.base_sum };
        if api.inspect_snapshot(&new).is_ok() {
            api.verify_snapshot(&new).unwrap();
            assert_eq!(home.attach("run new").sum(PAGES).unwrap(), expected, "{what:?}");
            api.remove_snapshot(&new).unwrap();
        } else if let Ok(vm) = api.inspect(&new) {
            if vm.pid.is_some() {
                assert_eq!(home.attach("console new").sum(PAGES).unwrap(), expected, "{what:?}");
            }
            api.remove(&new, true).unwrap();
        } else {
            assert!(!status.success(), "{what:?} made nothing, and did not say so");
        }
        if wrapper.get_program() != "env" || home.inspect("vm")["state"] == "running" {
            assert_eq!(console.sum(PAGES).unwrap(), source_sum, "{what:?} harmed its source");
        }
        api.gc(false).unwrap();
        let left = |folder| home.path.join(folder).read_dir().unwrap().count();
        assert_eq!(["snapshots", "vms", "tmp"].map(left), [1, 1, 0], "{what:?}");
        status.success()
    }
}

#[test]
fn a_save_that_fails_publishes_all_or_nothing() {
    let home = Home::native();
    let mut scene = Scene::new(&home, home.command("snapshot save vm new"));
    scene.play();
    scene.kill_vmm_of("vm");
}

#[test]
fn an_import_that_fails_publishes_all_or_nothing() {
    let home = Home::native();
    let (mut import, archive) = (home.command("snapshot import new"), home.path.join("archive"));
    import.arg(&archive);
    let mut scene = Scene::new(&home, import);
    stdout(home.command("snapshot export base").arg(archive));
    scene.play();
}

#[test]
fn a_pull_that_fails_publishes_all_or_nothing() {
    let (home, registry) = (Home::native(), Registry::start());
    let online = |line: &str| {
        let mut command = home.command(&format!("snapshot {line} {}/probe:1", registry.address));
        command.env("DOCKER_CONFIG", registry.folder.path()).env("RAMET_OFFLINE", "false");
        command
    };
    let mut scene = Scene::new(&home, online("pull new"));
    stdout(&mut online("push base"));
    scene.play();
}

#[test]
fn a_clone_that_fails_leaves_all_or_nothing() {
    let home = Home::native();
    let mut scene = Scene::new(&home, home.command("clone base --name new"));
    scene.play();
    scene.kill_vmm_of("new");
}

#[test]
fn a_fork_that_fails_leaves_all_or_nothing() {
    let home = Home::native();
    let mut scene = Scene::new(&home, home.command("fork vm --name new"));
    scene.play();
    ["new", "vm"].into_iter().for_each(|victim| scene.kill_vmm_of(victim));
}
