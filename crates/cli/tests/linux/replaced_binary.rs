//! An upgrade replaces the `ramet` binary under a server that is running.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::common::{BINARY, Home, scratch, stdout};

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The suite of transfers stands for the server's work. It is here because a home has one server at
/// a time, and this test has a home of its own.
#[test]
fn a_server_whose_binary_was_replaced_restarts_its_host_and_serves_transfers() {
    let home = Home::emulated_apart();
    let folder = tempfile::tempdir_in(scratch()).unwrap();
    let binary = folder.path().join("ramet");
    // A copy that this process wrote could be held open by another test's fork, and not run.
    stdout(Command::new("cp").arg(BINARY).arg(&binary));

    let usual = home.command("serve --listen 127.0.0.1:0 --max-upload 1M");
    let mut serve = Command::new(&binary);
    serve.args(usual.get_args()).envs(usual.get_envs().map(|(key, value)| (key, value.unwrap())));
    let mut server =
        KilledOnDrop(serve.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let mut python = Command::new(scratch().with_file_name("python/bin/python"));
    // With no proxy or E2B setting of the user's, the SDK can reach only this server.
    python.env_clear().env("E2B_DOMAIN", "localhost");
    for line in BufReader::new(server.0.stdout.take().unwrap()).lines().take(3) {
        let line = line.unwrap();
        let (name, value) = line.strip_prefix("export ").unwrap().split_once('=').unwrap();
        python.env(name, value);
    }

    std::fs::remove_file(&binary).unwrap();
    std::fs::write(&binary, "not a program").unwrap();
    home.ok("host stop");
    python.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/linux/sdk"));
    stdout(python.args(["-B", "-m", "unittest", "transfers"]));
}
