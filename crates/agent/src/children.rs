//! Reaps and kills processes. As init, the agent inherits every orphan.

use std::io;
use std::os::fd::OwnedFd;

use ramet_protocol::event_loop::{Interest, Ready, Source, WatchList};
use ramet_protocol::service::Exit;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};

use crate::support::Context;

pub struct Reaper(Source<OwnedFd>);

impl Reaper {
    pub fn new() -> io::Result<Self> {
        let signals = crate::sys::child_signals().cannot("watch for processes that end")?;
        Ok(Self(Source::new(signals)))
    }

    pub fn watch<'a>(&'a self, list: &mut WatchList<'a>) {
        list.watch(&self.0, Interest::IN);
    }

    pub fn reap(&self, ready: &Ready, mut process_ended: impl FnMut(Pid, Exit)) {
        if ready.readable(&self.0) {
            _ = rustix::io::read(&self.0, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                process_ended(pid, exit_of(status));
            }
        }
    }
}

pub fn exit_of(status: WaitStatus) -> Exit {
    let byte = |number| u8::try_from(number).unwrap_or(u8::MAX);
    match status.terminating_signal() {
        Some(signal) => Exit::Signal(byte(signal)),
        None => Exit::Code(status.exit_status().map_or(u8::MAX, byte)),
    }
}

/// Kills a command with its process group. What has left the group goes on.
pub fn kill(leader: Pid) {
    _ = rustix::process::kill_process_group(leader, Signal::KILL);
}
