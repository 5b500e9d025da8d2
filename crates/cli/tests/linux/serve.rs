//! `ramet serve`, through the real `e2b` package. The SDK's side is in `sdk/`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard};

use serde_json::Value;

use crate::common::{BINARY, Home, eventually, scratch, stdout, unique};
use crate::{EXAMPLES, warm};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/linux/sdk");

/// A home has one server at a time.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Dropping it is `kill -9`.
pub struct Server<'a> {
    home: &'a Home,
    child: Child,
    variables: Vec<(String, String)>,
    log: tempfile::NamedTempFile,
}

impl<'a> Server<'a> {
    fn start(turn: &MutexGuard<()>, flags: &str) -> Self {
        Self::start_with(turn, flags, &[])
    }

    fn start_with(_turn: &MutexGuard<()>, flags: &str, env: &[(&str, String)]) -> Self {
        Self::start_in(Home::linux(), &format!("--template warm={} {flags}", warm()), env)
    }

    fn start_in(home: &'a Home, flags: &str, env: &[(&str, String)]) -> Self {
        let mut command = home.command(&format!("serve --listen 127.0.0.1:0 {flags}"));
        command.envs(env.iter().cloned());
        Self::spawn(home, command)
    }

    pub fn spawn(home: &'a Home, mut command: Command) -> Self {
        let log = tempfile::NamedTempFile::new_in(scratch()).unwrap();
        let child = command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut server = Self { home, child, variables: Vec::new(), log };
        for line in BufReader::new(server.child.stdout.take().unwrap()).lines().take(3) {
            let line = line.unwrap();
            let (name, value) = line.strip_prefix("export ").unwrap().split_once('=').unwrap();
            server.variables.push((name.into(), value.into()));
        }
        assert_eq!(server.variables.len(), 3, "{}", server.log());
        server
    }

    fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    pub fn python(&self) -> Command {
        let python = scratch().with_file_name("python/bin/python");
        assert!(python.exists(), "{} is missing; run `.ci/setup test`", python.display());
        let mut command = Command::new(python);
        // With no proxy or E2B setting of the user's, the SDK can reach only this server.
        command.env_clear().envs(self.variables.clone()).env("E2B_DOMAIN", "localhost");
        command.current_dir(HERE).arg("-B");
        command
    }

    /// The suite can run `$RAMET` on the same home.
    #[track_caller]
    fn passes(&self, tests: &str) {
        let ramet = self.home.command("");
        let home = ramet.get_envs().filter_map(|(name, value)| Some((name, value?)));
        stdout(self.python().envs(home).env("RAMET", BINARY).args(["-m", "unittest", tests]));
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

macro_rules! suites {
    ($($name:ident: $module:literal $flags:literal,)*) => {$(
        #[test]
        fn $name() {
            let turn = turn();
            Server::start(&turn, $flags).passes($module);
        }
    )*};
}

suites! {
    the_sdk_manages_sandboxes: "sandboxes" "",
    the_sdk_runs_commands_and_terminals: "commands" "",
    the_sdk_reads_writes_and_watches_files: "files" "",
    the_async_sdk_works_too: "asynchronous" "",
    ports_carry_http_and_websockets: "ports" "",
    connections_are_bounded: "crowd" "--max-connections 8",
    slow_clients_are_dropped: "slow" "--client-timeout 3s",
}

#[test]
fn keys_tokens_and_limits_hold_and_the_log_gives_none_away() {
    let (turn, home) = (turn(), Home::linux());
    let server = Server::start(&turn, "--max-sandboxes 2 --max-total-memory 600M --max-upload 1M");
    let outsider = crate::warm_clone();
    let mut guards = server.python();
    stdout(
        guards.env("VM", &outsider.name).env("SNAPSHOT", warm()).args(["-m", "unittest", "guards"]),
    );

    let key = home.path.join("serve/api-key");
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let log = server.log();
    assert_eq!(log.contains("no security boundary"), home.is_emulated());
    assert!(!log.contains("e2b_") && !log.contains("signature="), "{log}");
    let mut events = log.lines().skip(home.is_emulated().into()).map(serde_json::from_str::<Value>);
    assert!(events.clone().all(|event| event.is_ok()), "{log}");
    assert!(events.any(|event| event.unwrap()["status"] == 401), "{log}");
    home.refuses("serve --listen 127.0.0.1:0", "another `ramet serve`");
}

#[test]
fn the_emulated_host_is_served_on_loopback_only() {
    Home::emulated().refuses("serve --listen 0.0.0.0:0", "listen on loopback");
}

#[test]
fn a_sandbox_reaches_what_the_operator_allowed_unless_its_client_closed_it() {
    let [port, hold_port] = [false, true].map(|holds| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port().to_string();
        let greeted = move || {
            let greeted =
                listener.incoming().flatten().filter(|mut it| it.write_all(b"hello").is_ok());
            greeted.filter(|_| holds).collect::<Vec<_>>()
        };
        std::thread::spawn(greeted);
        port
    });
    let turn = turn();
    let flags = format!("--allow 127.0.0.1:{port} --allow 127.0.0.1:{hold_port}");
    let (server, ports) =
        (Server::start(&turn, &flags), [("PORT", port), ("HOLD_PORT", hold_port)]);
    stdout(server.python().envs(ports).args(["-m", "unittest", "network"]));
}

#[test]
fn with_the_internet_granted_a_client_can_deny_parts_of_it() {
    let (turn, env) = (turn(), [("RAMET_DNS", crate::network::resolver([1, 2, 3, 4]))]);
    Server::start_with(&turn, "--net", &env).passes("internet");
}

#[test]
fn after_kill_9_a_new_server_adopts_sandboxes_and_keeps_their_deadlines() {
    let (turn, home) = (turn(), Home::linux());
    let first = Server::start(&turn, "--allow unused.test");
    let state = stdout(first.python().args(["restart.py", "before"]));
    let key = first.variables[2].clone();
    drop(first);
    let ids: Value = serde_json::from_str(&state).unwrap();
    let vm = |which: &str| format!("e2b-{}", ids[which].as_str().unwrap());
    home.ok(&format!("rm -f {}", vm("lost")));

    let second = Server::start(&turn, "--cpu-weight 1");
    assert_eq!(second.variables[2], key);
    for narrowed in ["kept", "paused"].map(|which| home.inspect(&vm(which))) {
        assert!(narrowed["network"].is_null() && narrowed["cpu"]["weight"] == 1, "{narrowed}");
    }
    stdout(second.python().args(["restart.py", "after", &state]));
    eventually("the short one times out", || !home.names("ls").contains(&vm("short")));
}

#[test]
fn a_kill_9_among_creates_leaves_no_vm_that_the_next_server_does_not_list() {
    let (turn, home) = (turn(), Home::linux());
    let sandboxes = || home.names("ls").into_iter().filter(|name| name.starts_with("e2b-"));
    let (first, before) = (Server::start(&turn, ""), sandboxes().collect::<Vec<_>>());
    let mut client = first.python().args(["interrupted.py", "create"]).spawn().unwrap();
    eventually("one is made", || first.log().contains(r#""event":"create""#));
    drop(first);
    client.kill().and_then(|()| client.wait()).unwrap();

    stdout(Server::start(&turn, "").python().args(["interrupted.py", "check"]));
    assert_eq!(sandboxes().find(|name| !before.contains(name)), None);
}

#[test]
fn a_template_stays_while_it_is_in_use_and_damaged_files_stop_nothing_else() {
    let turn = turn();
    let home = Home::linux();
    let pins = || home.api().pins(&"serve".parse().unwrap()).unwrap();
    let source = crate::warm_clone();
    let snapshot = source.save();
    let flags = format!("--template moving={snapshot}");
    let run = |server: &Server, step: &[&str]| stdout(server.python().arg("pinned.py").args(step));

    let first = Server::start(&turn, &flags);
    let pin = home.api().pin_snapshot(&snapshot.parse().unwrap(), &"serve".parse().unwrap());
    let pin = pin.unwrap();
    home.ok(&format!("snapshot rm {snapshot}"));
    source.sh("echo changed > /state");
    home.ok(&format!("snapshot save {source} {snapshot}"));
    home.ok("gc");
    let id = run(&first, &["create"]);
    run(&first, &["rewind", &id]);
    drop(first);

    let host = if home.is_emulated() { "emulated" } else { "native" };
    let records = home.path.join("serve").join(host).join("sandboxes");
    let damaged = records.join("0".repeat(20));
    let stranger = records.join(format!(".{}", unique("notes")));
    std::fs::write(&damaged, "{").unwrap();
    std::fs::create_dir(&stranger).unwrap();
    let second = Server::start(&turn, &flags);
    run(&second, &["rewind", &id]);
    assert_eq!(second.log().matches(r#""event":"damaged""#).count(), 2, "{}", second.log());
    drop(second);
    std::fs::remove_file(damaged).unwrap();
    std::fs::remove_dir(stranger).unwrap();

    let third = Server::start(&turn, "");
    run(&third, &["rewind", &id]);
    assert!(pins().contains(&pin));
    run(&third, &["kill", &id]);
    eventually("the old template is freed", || !pins().contains(&pin));
}

#[test]
fn one_sandbox_cannot_fill_the_disk_and_none_is_made_below_the_reserve() {
    let turn = turn();
    Server::start(&turn, "--max-sandbox-disk 16M").passes("disk.Overrun");
    Server::start(&turn, "--min-free-disk 1000T").passes("disk.Reserve");
}

#[test]
#[ignore = "starts an emulated host of its own; make test-long runs it"]
fn under_default_flags_no_sandbox_fills_a_small_disk() {
    let home = Home::emulated_apart();
    let base = home.start_one("boot base builtin --memory 256M");
    base.sh("echo warm > /state");
    let flags = format!("--template warm={}", base.save());
    // The first start builds the template of `builtin`.
    drop(Server::start_in(&home, &flags, &[]));
    let leave_free = |mib: u64| {
        let fill = format!("fallocate -l $(($(stat -f -c '%a * %S' .) - ({mib} << 20))) filler");
        home.sh("host exec", &format!("cd /store; rm -f filler; sync; {fill}"));
    };
    leave_free(256);
    let server = Server::start_in(&home, &flags, &[]);
    server.passes("disk.Overrun");
    leave_free(32);
    server.passes("disk.Reserve");
}

#[test]
#[ignore = "starts an emulated host of its own; make test-long runs it"]
fn a_server_outlives_a_changed_image_and_starts_beside_a_damaged_vm_and_snapshot() {
    let home = Home::emulated_apart();
    let image = tempfile::tempdir().unwrap();
    let pull = |state: &str| {
        std::fs::write(image.path().join("state"), state).unwrap();
        home.ok(&format!("image pull {}", image.path().display()));
    };
    let run = |server: &Server, step: &[&str]| stdout(server.python().arg("pinned.py").args(step));
    let flags = format!("--template moving={}", image.path().display());
    pull("warm\n");
    let first = Server::start_in(&home, &flags, &[]);
    pull("changed\n");
    home.ok("gc");
    let kept = run(&first, &["create"]);
    let damaged = run(&first, &["create"]);
    run(&first, &["rewind", &kept]);
    drop(first);

    home.ok(&format!("snapshot save e2b-{damaged} broken"));
    home.ok(&format!("hibernate e2b-{damaged}"));
    let files = format!("/store -path '*/e2b-{damaged}/record' -o -path '*/broken/manifest'");
    home.sh("host exec", &format!("for file in $(find {files}); do echo junk > $file; done"));
    let second = Server::start_in(&home, &format!("{flags} --template broken"), &[]);
    assert_eq!(second.log().matches(r#""event":"damaged""#).count(), 2, "{}", second.log());
    run(&second, &["rewind", &kept]);
    assert_eq!(home.inspect(&format!("e2b-{damaged}"))["state"], "damaged");
    run(&second, &["kill", &damaged]);
}

#[test]
fn the_code_sandbox_example_contains_each_snippet() {
    let turn = turn();
    let server = Server::start(&turn, "");
    let said = stdout(server.python().arg(Path::new(EXAMPLES).join("code_sandbox.py")));
    assert_eq!(said, "ok: 42\nok: gone\nok: 42\nfailed (3): no such luck\ntimed out");
}
