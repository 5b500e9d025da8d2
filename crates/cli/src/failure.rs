//! How a command that failed ends.

use std::io;
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::output::{FAILURE, note};
use crate::wording;

/// The exit code that a shell gives for that signal.
const KILLED_BY_SIGPIPE: u8 = 141;

/// Prints an error, and returns the exit code for it.
pub fn report(error: &anyhow::Error) -> u8 {
    // As for any program whose reader has gone, there is nothing to say.
    if is_from_a_reader_that_has_gone(error) {
        return KILLED_BY_SIGPIPE;
    }
    note(wording::describe(error));
    FAILURE
}

fn is_from_a_reader_that_has_gone(error: &anyhow::Error) -> bool {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        return error.kind() == io::ErrorKind::BrokenPipe;
    }
    // The library's errors are text, since they cross to and from the emulated host. The pipe that
    // broke could also be one of its own, which is worth reporting.
    format!("{error:#}").contains(&Errno::PIPE.to_string()) && has_hung_up(io::stdout())
}

fn has_hung_up(stream: impl AsFd) -> bool {
    // Errors and hang-ups are reported without being asked for.
    let mut watched = [PollFd::new(&stream, PollFlags::empty())];
    rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}
