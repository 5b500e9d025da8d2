//! Writes the guest's dirty file data to its disks, on a thread of its own.
//!
//! A flush can take long, or never end if it waits for a FUSE daemon that is frozen. The event loop
//! must go on meanwhile.

use std::fs::File;
use std::io::{self, PipeReader};
use std::thread::JoinHandle;

use ramet_protocol::event_loop::{Interest, Ready, Source, WatchList};

use crate::support::Context;

const STACK_SIZE: usize = 64 << 10;

/// A flush in progress. If it is dropped, its thread goes on and nobody learns the outcome.
pub struct Flush {
    thread: JoinHandle<io::Result<()>>,
    /// Hangs up when the thread has done its work.
    done: Source<PipeReader>,
}

impl Flush {
    pub fn start() -> io::Result<Self> {
        let (done, held_until_done) = io::pipe().cannot("start a flush")?;
        let builder = std::thread::Builder::new().stack_size(STACK_SIZE);
        let thread = builder.spawn(move || {
            let _held_until_done = held_until_done;
            flush_file_systems()
        });
        Ok(Self { thread: thread.cannot("start a flush")?, done: Source::new(done) })
    }

    pub fn watch<'a>(&'a self, list: &mut WatchList<'a>) {
        list.watch(&self.done, Interest::IN);
    }

    pub fn is_done(&self, ready: &Ready) -> bool {
        ready.hung_up(&self.done)
    }

    /// Waits for the flush, unless it [is done](Self::is_done).
    pub fn outcome(self) -> io::Result<()> {
        self.thread.join().unwrap_or_else(|_| Err(io::Error::other("the flush panicked")))
    }
}

/// The root goes first, so that a stuck file system cannot keep it waiting. It is also the one whose
/// errors are reported, since `sync` reports none.
fn flush_file_systems() -> io::Result<()> {
    let root = File::open("/").cannot("open /")?;
    let outcome = rustix::fs::syncfs(root).cannot("flush the root file system");
    rustix::fs::sync();
    outcome
}
