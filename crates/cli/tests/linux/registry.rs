//! Debian's `docker-registry` on loopback, with a login.

use std::io::{self, BufRead, BufReader, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, OnceLock, mpsc};

use tempfile::TempDir;

use crate::common::{Home, stdout};

pub const LOGIN: &str = "me:secret";

/// Runs a script on this machine.
#[track_caller]
pub fn shell(folder: &Path, script: &str) -> String {
    stdout(Command::new("sh").args(["-ec", script]).current_dir(folder))
}

fn log_in(folder: &Path, address: &str) {
    let flags = "--tls-verify=false --authfile config.json -u me -p secret";
    shell(folder, &format!("skopeo login {flags} {address}"));
}

pub struct Registry {
    pub address: String,
    pub folder: TempDir,
    server: Child,
}

impl Registry {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        shell(folder.path(), "htpasswd -Bbc users me secret");
        let config = "{version: 0.1, log: {accesslog: {disabled: true}}, http: {addr: '127.0.0.1:0'}, \
            storage: {filesystem: {rootdirectory: ./data}}, auth: {htpasswd: {realm: test, path: users}}}";
        std::fs::write(folder.path().join("config.yml"), config).unwrap();
        let mut server = Command::new("docker-registry");
        let mut server = server
            .args(["serve", "config.yml"])
            .current_dir(&folder)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address = log
            .find_map(|line| {
                Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned())
            })
            .unwrap();
        std::thread::spawn(|| log.count());
        log_in(folder.path(), &address);
        Self { address, folder, server }
    }

    /// A `ramet` command that is logged in, and may go online.
    pub fn ramet(&self, line: &str) -> Command {
        self.ramet_in(Home::linux(), line)
    }

    pub fn ramet_in(&self, home: &Home, line: &str) -> Command {
        let mut command = home.command(line);
        self.log_in(&mut command);
        command
    }

    pub fn log_in<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("DOCKER_CONFIG", self.folder.path()).env("RAMET_OFFLINE", "false")
    }

    /// Returns the image's reference.
    pub fn upload(&self, folder: &Path, layout: &str, name: &str) -> String {
        let reference = format!("{}/{name}", self.address);
        shell(
            folder,
            &format!(
                "skopeo copy --dest-tls-verify=false --dest-creds {LOGIN} oci:{layout} docker://{reference}"
            ),
        );
        reference
    }

    /// Another address for it, where the first connection to bring `bytes` stalls. That one is then
    /// sent to the receiver, and once it is shut down, nothing answers any more.
    pub fn stalling_after(&self, bytes: u64) -> (String, mpsc::Receiver<TcpStream>) {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.address.clone());
        let (address, (stall, stalled)) = (listener.local_addr().unwrap(), mpsc::channel());
        let broken = Arc::new(OnceLock::new());
        std::thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                if broken.get().is_some() {
                    return;
                }
                let server = TcpStream::connect(&target).unwrap();
                let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
                std::thread::spawn(move || {
                    io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write))
                });
                let (stall, broken) = (stall.clone(), broken.clone());
                std::thread::spawn(move || {
                    if io::copy(&mut server.take(bytes), &mut &client)
                        .is_ok_and(|sent| sent == bytes)
                    {
                        _ = (broken.set(()), stall.send(client));
                    }
                });
            }
        });
        log_in(self.folder.path(), &address.to_string());
        (address.to_string(), stalled)
    }

    /// The files of all blobs, largest first.
    pub fn blobs(&self) -> Vec<PathBuf> {
        let list = shell(self.folder.path(), "ls -S data/docker/registry/v2/blobs/*/*/*/data");
        list.lines().map(|path| self.folder.path().join(path)).collect()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        _ = self.server.kill().and_then(|()| self.server.wait());
    }
}

/// Changes one byte in the middle of a file. Doing it again undoes it.
pub fn flip(path: &Path) {
    let mut bytes = std::fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(path, bytes).unwrap();
}
