//! One round of `poll`, for event loops that say afresh each time what they wait for.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Instant;

pub use rustix::event::PollFlags as Interest;
use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;

#[derive(Debug, Default)]
pub struct Poll<'a> {
    fds: Vec<PollFd<'a>>,
    deadline: Option<Instant>,
}

impl<'a> Poll<'a> {
    /// A hang-up is reported whatever the interest.
    pub fn watch(&mut self, fd: &'a impl AsFd, interest: Interest) {
        self.fds.push(PollFd::new(fd, interest));
    }

    /// Ends the wait by `deadline` at the latest.
    pub fn until(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |other| other.min(deadline)));
    }

    pub fn wait(mut self) -> io::Result<Ready> {
        let left = self.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        match rustix::event::poll(&mut self.fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let fired = self.fds.iter().filter(|fd| !fd.revents().is_empty());
        Ok(Ready(fired.map(|fd| (fd.as_fd().as_raw_fd(), fd.revents())).collect()))
    }
}

#[derive(Debug, Default)]
pub struct Ready(Vec<(RawFd, Interest)>);

impl Ready {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a read would return at once, with data or without.
    pub fn readable(&self, fd: impl AsFd) -> bool {
        self.has(fd, Interest::IN | Interest::HUP | Interest::ERR)
    }

    pub fn hung_up(&self, fd: impl AsFd) -> bool {
        self.has(fd, Interest::HUP | Interest::ERR)
    }

    fn has(&self, fd: impl AsFd, any_of: Interest) -> bool {
        let wanted = fd.as_fd().as_raw_fd();
        self.0.iter().any(|(fd, events)| *fd == wanted && events.intersects(any_of))
    }
}
