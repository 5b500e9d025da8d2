//! Looks after processes that no stream is attached to.

use std::os::fd::OwnedFd;
use std::time::Instant;

use ramet_protocol::event_loop::{Interest, Ready, Source, WatchList};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::process::Pid;

#[derive(Default)]
pub struct Background {
    drains: Vec<Source<OwnedFd>>,
    deadlines: Vec<(Pid, Instant)>,
}

impl Background {
    /// Drops what comes from `output` until its writers are gone, so they neither block nor die.
    pub fn drain(&mut self, output: Source<OwnedFd>) {
        self.drains.push(output);
    }

    pub fn kill_at(&mut self, pid: Pid, deadline: Instant) {
        self.deadlines.push((pid, deadline));
    }

    pub fn process_ended(&mut self, pid: Pid) {
        self.deadlines.retain(|(other, _)| *other != pid);
    }

    pub fn watch<'a>(&'a self, list: &mut WatchList<'a>) {
        for output in &self.drains {
            list.watch(output, Interest::IN);
        }
        for (_, deadline) in &self.deadlines {
            list.until(*deadline);
        }
    }

    pub fn pump(&mut self, ready: &Ready) {
        self.drains.retain(|output| !ready.readable(output) || discard_some(output));
        for (pid, _) in self.deadlines.extract_if(.., |(_, at)| *at <= Instant::now()) {
            crate::children::kill(pid);
        }
    }
}

/// Returns whether more may come.
fn discard_some(output: &OwnedFd) -> bool {
    let mut discarded = Vec::with_capacity(16 << 10);
    let read = rustix::io::read(output, spare_capacity(&mut discarded));
    matches!(read, Ok(1..) | Err(Errno::AGAIN))
}
