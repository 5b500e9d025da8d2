//! Starts the `ramet` binary in a role that serves one VM, and hands it its orders.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use ramet_vmm::api::link;
use rustix::process::{Resource, Rlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Config;

/// The helper gets none of the caller's environment, and none of its terminal's signals. Returns
/// the socket that is its stdin.
pub fn start(config: &Config, role: &str, orders: &impl Serialize) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = crate::binary::command(&config.binary, role)?;
    command.env_clear().current_dir("/").process_group(0);
    let mut child =
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    drop(command);
    // A caller that forks must stay single-threaded, and is about to exit anyway.
    if !config.may_fork {
        std::thread::Builder::new().spawn(move || child.wait())?;
    }
    link::send(&ours, orders).map(|()| ours)
}

/// The helper's side. Its own limits bound its sockets, so it lifts the one on descriptors.
pub fn orders<T: DeserializeOwned>() -> io::Result<T> {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    link::receive(&stdin()?)
}

pub fn stdin() -> io::Result<UnixStream> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}
