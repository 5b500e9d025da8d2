//! Debian's `docker-registry` on loopback, with a login.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::common::{Home, stdout};

pub const LOGIN: &str = "me:secret";

/// Runs a script on this machine.
#[track_caller]
pub fn shell(folder: &Path, script: &str) -> String {
    stdout(Command::new("sh").args(["-ec", script]).current_dir(folder))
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
        let login = format!(
            "skopeo login --tls-verify=false --authfile config.json -u me -p secret {address}"
        );
        shell(folder.path(), &login);
        Self { address, folder, server }
    }

    /// A `ramet` command that is logged in, and may go online.
    pub fn ramet(&self, line: &str) -> Command {
        let mut command = Home::linux().command(line);
        command.env("DOCKER_CONFIG", self.folder.path()).env("RAMET_OFFLINE", "false");
        command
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
