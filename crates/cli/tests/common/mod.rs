//! Drives the real `ramet` binary, in home folders that belong to the tests.
#![allow(dead_code, reason = "each test binary uses its own part")]

use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use ramet_probe::{Duplex, Probe};
use serde_json::Value;

/// `.ci/test-release` names the release build.
pub const BINARY: &str = match option_env!("RAMET_TEST_BINARY") {
    Some(other) => other,
    None => env!("CARGO_BIN_EXE_ramet"),
};

/// `long` under `make test-long`.
pub fn scaled<T>(short: T, long: T) -> T {
    if std::env::var_os("RAMET_TEST_LONG").is_some() { long } else { short }
}

pub fn scratch() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

pub fn probe_image() -> &'static str {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let file = tempfile::NamedTempFile::new_in(scratch()).unwrap();
        std::fs::write(&file, ramet_probe::IMAGE).unwrap();
        file.persist(scratch().join("probe.elf")).unwrap();
        scratch().join("probe.elf")
    });
    PATH.to_str().unwrap()
}

/// Waits for something that another process is about to do. The limit only ends a hang.
#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !happened() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn unique(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{stem}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub struct Home {
    pub path: PathBuf,
    host: &'static str,
}

impl Home {
    /// An empty home on this machine's KVM.
    pub fn native() -> Self {
        Self { path: tempfile::tempdir_in(scratch()).unwrap().keep(), host: "native" }
    }

    /// An emulated host that no other test uses.
    pub fn emulated_apart() -> Self {
        Self { path: tempfile::tempdir_in(scratch()).unwrap().keep(), host: "emulated" }
    }

    /// The one emulated host that tests share. Each run starts it afresh.
    pub fn emulated() -> &'static Self {
        static HOME: OnceLock<Home> = OnceLock::new();
        HOME.get_or_init(|| Self::wiped("emulated", "emulated"))
    }

    /// The shared home for Linux guests: on hardware where there is some.
    pub fn linux() -> &'static Self {
        static HOME: OnceLock<Home> = OnceLock::new();
        match ramet_manager::has_hardware_virtualization() {
            true => HOME.get_or_init(|| Self::wiped("native", "native")),
            false => Self::emulated(),
        }
    }

    pub fn wiped(folder: &str, host: &'static str) -> Self {
        let path = scratch().join(folder);
        drop(Self { path: path.clone(), host });
        Self { path, host }
    }

    pub fn is_emulated(&self) -> bool {
        self.host == "emulated"
    }

    /// `line` is split at spaces. Add arguments that hold spaces to the result.
    pub fn command(&self, line: &str) -> Command {
        self.command_of(BINARY.as_ref(), line)
    }

    /// Like [`Self::command`], for another build of Ramet.
    pub fn command_of(&self, binary: &Path, line: &str) -> Command {
        let mut command = Command::new(binary);
        command.args(line.split_whitespace()).stdin(Stdio::null());
        command.env("RAMET_HOME", &self.path).env("RAMET_HOST", self.host);
        command.env("RAMET_CACHE", scratch().join("cache"));
        command.env("RAMET_EMULATED_MEMORY_MIB", "8192");
        command.env("RAMET_OFFLINE", "true");
        command
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        stdout(&mut self.command(line))
    }

    /// Checks that Ramet refuses, with a message that holds `cause`.
    #[track_caller]
    pub fn refuses(&self, line: &str, cause: &str) {
        refusal(&mut self.command(line), cause);
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line)).unwrap()
    }

    #[track_caller]
    pub fn inspect(&self, vm: &str) -> Value {
        self.json(&format!("inspect {vm}"))
    }

    pub fn names(&self, list: &str) -> Vec<String> {
        let all = self.json(&format!("{list} --json"));
        all.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap().into()).collect()
    }

    /// Runs a shell script after `line`, such as `exec VM` or `run SNAPSHOT`.
    #[track_caller]
    pub fn sh(&self, line: &str, script: &str) -> String {
        stdout(self.command(line).args(["--", "sh", "-c", script]))
    }

    /// Runs a script on the machine that runs the VMs, in the folder that holds their files.
    #[track_caller]
    pub fn sh_on_host(&self, script: &str) -> String {
        if self.is_emulated() {
            self.sh("host exec --timeout 600s", &format!("set -e; cd /store; {script}"))
        } else {
            stdout(Command::new("sh").args(["-ec", script]).current_dir(&self.path))
        }
    }

    /// Runs a command that prints the names of new VMs.
    #[track_caller]
    pub fn start(&self, line: &str) -> Vec<Vm<'_>> {
        self.ok(line).lines().map(|name| Vm { home: self, name: name.into() }).collect()
    }

    #[track_caller]
    pub fn start_one(&self, line: &str) -> Vm<'_> {
        self.start(line).pop().unwrap()
    }

    /// Boots `probe`, and waits until it answers.
    #[track_caller]
    pub fn boot_probe(&self, flags: &str) -> (Vm<'_>, Console) {
        let mut boot = self.command(&format!("boot {} --bare {flags} --kernel", unique("probe")));
        let vm = Vm { home: self, name: stdout(boot.arg(probe_image())) };
        let console = vm.console();
        (vm, console)
    }

    /// Runs `console VM` or `run SNAPSHOT`, and waits until `probe` answers.
    #[track_caller]
    pub fn attach(&self, line: &str) -> Console {
        let mut console = Console::spawn(&mut self.command(line));
        console.ping().unwrap();
        console
    }

    /// The Rust API on the same home.
    pub fn api(&self) -> ramet_manager::Ramet {
        let mut config = ramet_manager::Config::load_from(&self.path).unwrap();
        (config.binary, config.host) = (BINARY.into(), self.host.parse().unwrap());
        config.cache = Some(scratch().join("cache"));
        config.emulated_memory_mib = 8192;
        config.offline = true;
        ramet_manager::Ramet::open(config).unwrap()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let quietly = |line: &str| _ = self.command(line).output();
        if self.is_emulated() {
            quietly("host stop");
        } else {
            for vm in std::fs::read_dir(self.path.join("vms")).into_iter().flatten().flatten() {
                quietly(&format!("rm -f {}", vm.file_name().display()));
            }
            quietly("gc");
        }
        _ = std::fs::remove_dir_all(&self.path);
    }
}

/// Has a program such as `prlimit` run `command`.
pub fn wrap<'a>(wrapper: &'a mut Command, command: &Command) -> &'a mut Command {
    wrapper.arg(command.get_program()).args(command.get_args()).stdin(Stdio::null());
    wrapper.envs(command.get_envs().filter_map(|(key, value)| Some((key, value?))));
    wrapper.env_remove("LD_LIBRARY_PATH")
}

/// What a command that must succeed printed, trimmed.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let (arguments, stderr) = (command.get_args(), String::from_utf8_lossy(&stderr));
    assert!(status.success(), "{:?}: {status}: {stderr}", arguments.collect::<Vec<_>>());
    String::from_utf8(stdout).unwrap().trim().into()
}

#[track_caller]
pub fn refusal(command: &mut Command, cause: &str) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let (arguments, stderr) =
        (command.get_args().collect::<Vec<_>>(), String::from_utf8_lossy(&stderr));
    assert!(
        status.code() == Some(125) && stderr.contains(cause),
        "{arguments:?}: {status}: {stderr}"
    );
}

/// A VM that is removed when the test is done with it.
pub struct Vm<'a> {
    pub home: &'a Home,
    pub name: String,
}

impl Vm<'_> {
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.home.sh(&format!("exec {self}"), script)
    }

    #[track_caller]
    pub fn console(&self) -> Console {
        self.home.attach(&format!("console {self}"))
    }

    /// Returns the snapshot's name.
    #[track_caller]
    pub fn save(&self) -> String {
        self.home.ok(&format!("snapshot save {self} {}", unique("snapshot")))
    }

    #[track_caller]
    pub fn inspect(&self) -> Value {
        self.home.inspect(&self.name)
    }

    #[track_caller]
    pub fn private_bytes(&self) -> u64 {
        self.inspect()["usage"]["private_bytes"].as_u64().unwrap()
    }
}

impl std::fmt::Display for Vm<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.name.fmt(f)
    }
}

impl Drop for Vm<'_> {
    fn drop(&mut self) {
        _ = self.home.command(&format!("rm -f {self}")).output();
    }
}

/// `probe`, through the stdio of a `ramet` process.
pub struct Console {
    probe: Probe<Duplex<ChildStdout, ChildStdin>>,
    pub child: Child,
}

impl Console {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let streams = Duplex(child.stdout.take().unwrap(), child.stdin.take().unwrap());
        Self { probe: Probe::new(streams), child }
    }
}

impl std::ops::Deref for Console {
    type Target = Probe<Duplex<ChildStdout, ChildStdin>>;

    fn deref(&self) -> &Self::Target {
        &self.probe
    }
}

impl std::ops::DerefMut for Console {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.probe
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            signal(&self.child, rustix::process::Signal::TERM);
            _ = self.child.wait();
        }
    }
}

pub fn signal(child: &Child, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_child(child), signal).unwrap();
}
