//! Keeps a helper's processes running: when one dies, all are started again.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ramet_protocol::event_loop::{EventLoop, Interest, Source, WatchList};
use ramet_protocol::ipc;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, Signal, WaitId, WaitIdOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fork::SingleThreaded;

/// Workers that die this often in a row, each time within [`HEALTHY_AFTER`], are given up on.
const MAX_QUICK_DEATHS: u32 = 10;
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
const RESTART_DELAY: Duration = Duration::from_millis(100);

/// The processes that a supervisor has started, each with its name and its pidfd.
pub struct Workers<'a> {
    single_threaded: &'a SingleThreaded,
    processes: Vec<(&'static CStr, OwnedFd)>,
}

impl Workers<'_> {
    /// Runs `work` in a child process. That has stdio, the descriptors in `input`, and no others.
    pub fn start<T: Serialize + DeserializeOwned>(
        &mut self,
        name: &'static CStr,
        input: &T,
        work: fn(T) -> io::Result<()>,
    ) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        let pid = self.single_threaded.fork(None, move |single_threaded| {
            #[expect(unsafe_code, reason = "closes the supervisor's descriptors")]
            // SAFETY: their owners are in the parent's frames, to which the child never returns.
            unsafe { single_threaded.close_all_but(&[theirs.as_raw_fd()]) }?;
            rustix::thread::set_name(name)?;
            let input = ipc::receive(&theirs)?;
            drop(theirs);
            work(input)
        })?;
        self.processes.push((name, rustix::process::pidfd_open(pid, PidfdFlags::empty())?));
        ipc::send(&ours, input)
    }

    /// Waits until `finished` is readable or a worker ends. Returns whether one died.
    fn wait(&self, finished: BorrowedFd) -> io::Result<bool> {
        let mut event_loop = EventLoop::new()?;
        let finished = Source::new(finished);
        let processes: Vec<_> =
            self.processes.iter().map(|(_, pidfd)| Source::new(pidfd)).collect();
        loop {
            let mut list = WatchList::default();
            list.watch(&finished, Interest::IN);
            for process in &processes {
                list.watch(process, Interest::IN);
            }
            let ready = event_loop.wait(list)?;
            if ready.readable(&finished) {
                return Ok(false);
            }
            if !ready.is_empty() {
                return Ok(true);
            }
        }
    }

    /// Ends the workers that are left, and logs how each one ended.
    fn reap(self) -> io::Result<()> {
        for (name, process) in &self.processes {
            _ = rustix::process::pidfd_send_signal(process, Signal::KILL);
            let status =
                rustix::process::waitid(WaitId::PidFd(process.as_fd()), WaitIdOptions::EXITED)?;
            let code = status.and_then(|status| status.exit_status());
            let signal = status.and_then(|status| status.terminating_signal());
            tracing::warn!(code, signal, "{} ended, and is started again", name.to_string_lossy());
        }
        Ok(())
    }
}

/// Calls `start` to start the workers, and again whenever one ends, until `finished` is readable.
/// The workers then have to end by themselves.
pub fn supervise(
    single_threaded: &SingleThreaded,
    finished: BorrowedFd,
    mut start: impl FnMut(&mut Workers) -> io::Result<()>,
) -> io::Result<()> {
    single_threaded.keep_zombies();
    let mut quick_deaths = 0;
    while quick_deaths < MAX_QUICK_DEATHS {
        let mut workers = Workers { single_threaded, processes: Vec::new() };
        start(&mut workers)?;
        let started = Instant::now();
        // A worker may notice the end a moment before we do.
        if !workers.wait(finished)? || is_readable_within(finished, RESTART_DELAY)? {
            return Ok(());
        }
        workers.reap()?;
        quick_deaths = if started.elapsed() < HEALTHY_AFTER { quick_deaths + 1 } else { 0 };
    }
    Err(io::Error::other("its processes keep dying; the next command on this VM tries again"))
}

fn is_readable_within(descriptor: BorrowedFd, timeout: Duration) -> io::Result<bool> {
    let timeout = Timespec::try_from(timeout).ok();
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    Ok(rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))? > 0)
}
